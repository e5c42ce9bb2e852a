"""Words of the job journal that the app's first frame needs, before the journal itself is loaded."""

LOGIN_NOTE = "paused until you log in"
UNFINISHED = ("running", "interrupted")
