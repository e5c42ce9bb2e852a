"""Plain JSON calls, with the same credentials as the library.

google-cloud-tpu raises ParseError on real operation replies, after the server has accepted the change,
and on locations. It also drops fields that a recreate must keep, such as the boot disk's key.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from google.auth.transport.requests import AuthorizedSession, Request
from urllib3.exceptions import HTTPError

from tpu_tui.cloud import failures
from tpu_tui.cloud.credentials import Login
from tpu_tui.cloud.shapes import WrongShape
from tpu_tui.cloud.transport import Transport
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json
from tpu_tui.settings import Settings


class Http:
    def __init__(self, settings: Settings) -> None:
        self.login = Login(settings)
        self._settings = settings
        self._transport = Transport(settings)
        token_session = requests.Session()
        self._transport.carry(token_session)
        self._token_request = Request(token_session)
        self._session = self.new_session()

    def new_session(
        self, check: Callable[[requests.Response], None] = lambda reply: None
    ) -> requests.Session:
        """A session with our login and transport. `check` sees each reply before its caller does."""
        session = _CheckedSession(self.login, self._token_request, check)
        self._transport.carry(session)
        return session

    def log_in(self) -> str:
        """Get a token now, and return the account's email where that is known."""
        self.login.refresh(self._token_request)
        return self.login.account

    def account(self) -> str:
        """Only a login tells whose it is, so this logs in if nothing has yet."""
        return self.login.account if self.login.token else self.log_in()

    def request(
        self, method: str, url: str, params: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        with self.translating():
            return self.answer(self._session.request(method, url, params=params, json=body))

    def answer(self, reply: requests.Response) -> Json:
        """The JSON object of a call that succeeded."""
        if reply.status_code != 200:
            raise self.refusal(reply)
        body = _json(reply)
        if not isinstance(body, dict):
            raise WrongShape("it is not a JSON object")
        return body

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turns a dropped connection, a timeout or a garbled reply into an outage."""
        try:
            yield
        except WrongShape as error:
            detail = f"unreadable reply: {error}"
            raise failures.failure(Failure.OUTAGE, detail, self._settings.project) from error
        except (requests.RequestException, HTTPError) as error:
            cause: BaseException = error
            while cause.__context__ is not None:
                cause = cause.__context__
            raise failures.failure(Failure.OUTAGE, str(cause), self._settings.project) from error

    def refusal(self, reply: requests.Response) -> CloudError:
        body = _json(reply)
        if not _is_googles_error(reply.status_code, body):
            # A proxy's or load balancer's page says nothing about the resource, and may echo our request.
            detail = f"HTTP {reply.status_code}, with a reply that is not Google's"
            return failures.failure(Failure.OUTAGE, detail, self._settings.project)
        error = failures.from_reply(reply.status_code, body, self._settings.project)
        if error.kind is Failure.LOGIN:
            error.hint = self.login.hint
        return error


class _CheckedSession(AuthorizedSession):
    def __init__(self, login: Login, token_request: Request, check: Callable[[requests.Response], None]):
        super().__init__(login, auth_request=token_request)  # type: ignore[no-untyped-call]
        self._check = check

    def request(self, *args: Any, **options: Any) -> Any:
        reply = super().request(*args, **options)  # type: ignore[no-untyped-call]
        self._check(reply)
        return reply


def _json(reply: requests.Response) -> Any:
    try:
        return reply.json()
    except (ValueError, RecursionError):
        return None


def _is_googles_error(status: int, body: Any) -> bool:
    error = body.get("error") if isinstance(body, dict) else None
    if status < 400 or not isinstance(error, dict):
        return False
    if error.get("code") != status or not isinstance(error.get("message"), str):
        return False
    # Compute Engine's errors have a list of reasons where the others have a status.
    return status != 404 or error.get("status") == "NOT_FOUND" or isinstance(error.get("errors"), list)
