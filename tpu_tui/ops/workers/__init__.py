"""Work on a TPU's workers, for the app, the commands and jobs alike."""
