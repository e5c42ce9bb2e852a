"""Plain JSON calls, with the same credentials as the library.

google-cloud-tpu raises ParseError on real operation replies, after the server has accepted the change,
and on locations. It also drops fields that a recreate must keep, such as the boot disk's key.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import requests
from google.auth.transport.requests import AuthorizedSession, Request

from tpu_tui.cloud import failures
from tpu_tui.cloud.credentials import Login
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json
from tpu_tui.settings import Settings


class Http:
    def __init__(self, settings: Settings) -> None:
        self.login = Login(settings)
        self._settings = settings
        self._session = AuthorizedSession(self.login)

    def log_in(self) -> str:
        """Get a token now, and return the account's email where that is known."""
        self.login.refresh(Request())
        return self.login.account

    def request(
        self, method: str, url: str, params: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        with self.translating():
            timeout = self._settings.request_timeout
            reply = self._session.request(method, url, params=params, json=body, timeout=timeout)
            if not reply.ok:
                raise self.refusal(reply)
            return dict(reply.json())

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turns a dropped connection, a timeout or a garbled reply into an outage."""
        try:
            yield
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__ is not None:
                cause = cause.__context__
            raise failures.failure(Failure.OUTAGE, str(cause), self._settings.project) from error

    def refusal(self, reply: requests.Response) -> CloudError:
        try:
            body = reply.json()
        except ValueError:
            body = reply.text
        error = failures.from_reply(reply.status_code, body, self._settings.project)
        if error.kind is Failure.LOGIN:
            error.hint = self.login.hint
        return error
