"""Plain JSON calls, with the same credentials as the library.

google-cloud-tpu raises ParseError on real operation replies, after the server has accepted the change,
and on locations. It also drops fields that a recreate must keep, such as the boot disk's key.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import requests

from tpu_tui.cloud import failures, trace
from tpu_tui.cloud.credentials import Login
from tpu_tui.cloud.shapes import WrongShape
from tpu_tui.cloud.transport import Network, Transport
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json
from tpu_tui.settings import Settings
from tpu_tui.text import shell_word


class Http:
    def __init__(self, settings: Settings) -> None:
        if trace.is_inherited():
            trace.start()
        self.login = Login(settings)
        self._settings = settings
        self._network = Network(settings)
        self._transport = Transport(settings, self._network)
        self._token_request = _TokenRequest(Transport(settings, self._network, for_logins=True))
        self._session = self.new_session()

    def new_session(
        self, check: Callable[[requests.Response], None] = lambda reply: None, timeout: float | None = None
    ) -> requests.Session:
        """A session with our login and transport. `check` sees each reply before its caller does."""
        session = _LoggedInSession(self.login, self._token_request, check)
        if timeout is None:
            self._transport.carry(session)
        else:
            Transport(replace(self._settings, request_timeout=timeout), self._network).carry(session)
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
        except requests.RequestException as error:
            outage = failures.failure(Failure.OUTAGE, str(error), self._settings.project)
            if "CERTIFICATE_VERIFY_FAILED" in outage.message:
                outage.hint = (
                    "Behind a proxy that inspects TLS, run: gcloud config set core/custom_ca_certs_file FILE"
                )
            elif self._network.proxy:
                outage.hint = (
                    f"Check the network, and gcloud's proxy: {trace.without_passwords(self._network.proxy)}"
                )
            raise outage from error

    def refusal(self, reply: requests.Response) -> CloudError:
        body = _json(reply)
        if not _is_googles_error(reply.status_code, body):
            # A proxy's or load balancer's page says nothing about the resource, and may echo our request.
            detail = f"HTTP {reply.status_code}, with a reply that is not Google's"
            return failures.failure(Failure.OUTAGE, detail, self._settings.project)
        error = failures.from_reply(reply.status_code, body, self._settings.project)
        error.hint = self._hint_for(error)
        return error

    def _hint_for(self, error: CloudError) -> str:
        """Google's reply alone does not say how we logged in, nor who as."""
        login = self.login
        if error.kind is Failure.LOGIN:
            return (
                f"{error.hint} The login in use is {login.source}."
                if "scope" in error.message
                else login.hint
            )
        if error.kind is Failure.API_DISABLED and login.quota_project_id:  # Google gives only its number
            return re.sub(r"--project=\d+$", lambda _: f"--project={login.quota_project_id}", error.hint)
        if (
            error.kind is Failure.PERMISSION
            and login.quota_project_id
            and "serviceusage" in error.message.lower()
        ):
            return (
                f"Have the owner of the quota project, {login.quota_project_id}, give you "
                "roles/serviceusage.serviceUsageConsumer. "
                "Or run: gcloud config set billing/quota_project PROJECT"
            )
        if login.account_is_assumed:
            return error.hint
        kind = "serviceAccount" if login.account.endswith(".gserviceaccount.com") else "user"
        return error.hint.replace("user:YOUR_EMAIL", shell_word(f"{kind}:{login.account}"))


class _TokenRequest:
    """How google-auth reaches a login service. Its module loads cryptography, which a ready token skips."""

    def __init__(self, transport: Transport) -> None:
        self.session = requests.Session()
        self.session.hooks["response"].append(_refuse_foreign_page)
        transport.carry(self.session)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._request(*args, **options)

    @cached_property
    def _request(self) -> Any:
        from google.auth.transport.requests import Request

        return Request(self.session)


class _LoggedInSession(requests.Session):
    def __init__(
        self, login: Login, token_request: _TokenRequest, check: Callable[[requests.Response], None]
    ) -> None:
        super().__init__()
        self._login, self._token_request, self._check = login, token_request, check

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        self._login.before_request(
            self._token_request, str(request.method), str(request.url), request.headers
        )
        reply = super().send(request, **options)
        if reply.status_code == 401:
            already_renewed = request.headers["Authorization"] != f"Bearer {self._login.token}"
            if not already_renewed:
                self._login.refresh(self._token_request)
            self._login.apply(request.headers)  # type: ignore[no-untyped-call]
            reply = super().send(request, **options)
        self._check(reply)
        return reply


def _refuse_foreign_page(reply: requests.Response, **_options: Any) -> None:
    """google-auth would take a proxy's error page for a refused login, and anything at all for a token."""
    body = _json(reply)
    if isinstance(body, dict):
        foreign = not isinstance(body.get("access_token", ""), str)
    else:  # metadata servers do answer in plain text
        foreign = reply.status_code != 200 and "Metadata-Flavor" not in reply.request.headers
    if foreign:
        raise requests.ConnectionError(f"HTTP {reply.status_code}, with a reply that is not Google's")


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
