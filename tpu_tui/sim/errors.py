"""Refusals, in the shapes that the service sends them."""

from tpu_tui.sim.records import Json

_RPC_AND_HTTP = {
    "INVALID_ARGUMENT": (3, 400),
    "DEADLINE_EXCEEDED": (4, 504),
    "NOT_FOUND": (5, 404),
    "ALREADY_EXISTS": (6, 409),
    "PERMISSION_DENIED": (7, 403),
    "RESOURCE_EXHAUSTED": (8, 429),
    "FAILED_PRECONDITION": (9, 400),
    "ABORTED": (10, 409),
    "INTERNAL": (13, 500),
    "UNAVAILABLE": (14, 503),
    "UNAUTHENTICATED": (16, 401),
}


class ApiError(Exception):
    def __init__(self, status: str, message: str, **details: Json) -> None:
        """Each detail is named after its google.rpc message."""
        super().__init__(message)
        self.status = status
        self.rpc_code, self.http_code = _RPC_AND_HTTP[status]
        typed = [{"@type": f"type.googleapis.com/google.rpc.{kind}"} | body for kind, body in details.items()]
        self._details = {"details": typed} if typed else {}

    def on_call(self) -> Json:
        return {
            "error": {"code": self.http_code, "message": str(self), "status": self.status} | self._details
        }

    def in_operation(self) -> Json:
        return {"code": self.rpc_code, "message": f"{self} [EID: 0x{id(self):x}]"} | self._details


class TokenRefused(Exception):
    """The token service speaks OAuth, whose errors have a shape of their own."""

    def __init__(self, code: str, description: str) -> None:
        super().__init__(description)
        self.body = {"error": code, "error_description": description}


def invalid(message: str) -> ApiError:
    return ApiError("INVALID_ARGUMENT", message)


def not_found(path: str) -> ApiError:
    return ApiError("NOT_FOUND", f"Resource '{path}' was not found", ResourceInfo={"resourceName": path})


def already_exists(path: str) -> ApiError:
    return ApiError(
        "ALREADY_EXISTS", f"Resource '{path}' already exists", ResourceInfo={"resourceName": path}
    )
