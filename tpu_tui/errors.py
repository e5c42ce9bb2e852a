"""Typed failures. Each says what happened and what to do next."""

from enum import StrEnum


class TpuTuiError(Exception):
    """A failure that is shown to the user without a traceback."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class BadInput(TpuTuiError):
    """A flag, name, setting or file that cannot be used as given."""

    exit_code = 2


class Refused(TpuTuiError):
    """A guard stopped the action before it changed anything."""


class Reserved(Refused):
    """Someone else holds the TPU. `--force` overrides this guard and no other."""


class LocksUnknown(Reserved):
    """The team's bucket cannot be read, which may pass."""


class Gone(Refused):
    """The API has confirmed that a TPU which was there a moment ago is not."""

    def __init__(self, tpu: object) -> None:
        super().__init__(f"{tpu} no longer exists.", "See what does: tpu-tui list")


class Failure(StrEnum):
    """Why a call to Google failed. Each kind has its own next step and retry rule."""

    STOCKOUT = "stockout"
    QUOTA = "quota"
    NO_QUOTA = "no_quota"
    RATE_LIMIT = "rate_limit"
    PERMISSION = "permission"
    API_DISABLED = "api_disabled"
    ZONE_UNAVAILABLE = "zone_unavailable"
    LOGIN = "login"
    BAD_SPEC = "bad_spec"
    WRONG_STATE = "wrong_state"
    NOT_FOUND = "not_found"
    EXISTS = "exists"
    BUSY = "busy"
    ABORTED = "aborted"
    OUTAGE = "outage"


class CloudError(TpuTuiError):
    def __init__(self, kind: Failure, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.kind = kind

    @property
    def transient(self) -> bool:
        """Whether the same call may succeed later with no change to it."""
        return self.kind in (Failure.RATE_LIMIT, Failure.OUTAGE, Failure.BUSY, Failure.LOGIN)
