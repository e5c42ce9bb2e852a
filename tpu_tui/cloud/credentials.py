"""Choosing who we act as, and keeping a token for them. docs/settings.md gives the order."""

import json
import os
import re
import threading
import time
import warnings
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import google.auth
import google.auth.credentials
import google.auth.exceptions

from tpu_tui.cloud import trace
from tpu_tui.cloud.account import borrow_token, gcloud_is_installed, on_compute_engine
from tpu_tui.cloud.transport import Network
from tpu_tui.errors import BadInput, CloudError, Failure
from tpu_tui.gcloud_config import GcloudConfig, config_dir
from tpu_tui.settings import Settings, checked_endpoint
from tpu_tui.text import one_line
from tpu_tui.tomlfile import is_absent, read_text

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ADC_LOGIN = "Run: gcloud auth application-default login"
_FITS_A_HEADER = re.compile(r"[!-~]+")
# What google-auth lets out when a file, or a login service's reply, has the wrong shape.
_SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class _Grant(NamedTuple):
    token: str
    expiry: datetime | None = None
    account: str = ""  # empty where the credentials do not say
    quota_project: str = ""


class Login(google.auth.credentials.Credentials):
    """Looks for its source again at every refresh, so a long watch goes on once the user has logged in."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._settings = settings
        self._lock = threading.Lock()
        self._last_try = -1.0
        self._last_failure: CloudError | None = None
        self.account = settings.account
        self.account_is_assumed = True  # gcloud's account stands in for one that the credentials do not name
        self.source = ""
        self.hint = _ADC_LOGIN

    def before_request(self, request: Any, method: str, url: str, headers: Any) -> None:
        asked = time.monotonic()
        if not self.valid:
            self._refresh_once_since(asked, request)
        self.apply(headers)  # type: ignore[no-untyped-call]

    def refresh(self, request: Any) -> None:
        self._refresh_once_since(time.monotonic(), request)

    def _refresh_once_since(self, asked: float, request: Any) -> None:
        """Parallel calls share one refresh, and its failure, or each would wait out a timeout in turn."""
        with self._lock:
            if self._last_try < asked:
                self._last_failure = None
                try:
                    self._log_in(request)
                except CloudError as error:
                    self._last_failure = error
                self._last_try = time.monotonic()
            if failure := self._last_failure:
                raise CloudError(failure.kind, failure.message, failure.hint) from failure

    def _log_in(self, request: Any) -> None:
        try:
            grant = self._grant(GcloudConfig(self._settings.configuration), request)
        except BadInput as error:
            raise CloudError(Failure.LOGIN, error.message, f"{error.hint} {self.hint}") from error
        if not isinstance(grant.token, str) or not _FITS_A_HEADER.fullmatch(grant.token):
            raise CloudError(
                Failure.LOGIN, f"What came from {self.source} is not an access token.", self.hint
            )
        quota_project = self._settings.quota_project or grant.quota_project
        if quota_project and not _FITS_A_HEADER.fullmatch(quota_project):
            hint = "Correct billing/quota_project, or the credentials' quota_project_id."
            raise CloudError(Failure.LOGIN, f"{quota_project!r} cannot be a quota project.", hint)
        trace.keep_secret(grant.token)
        self._quota_project_id = quota_project or None
        self.account, self.account_is_assumed = grant.account or self._settings.account, not grant.account
        self.token, self.expiry = grant.token, grant.expiry

    def _grant(self, gcloud: GcloudConfig, request: Any) -> _Grant:
        if chain := gcloud.value("auth/impersonate_service_account"):
            target = chain.rpartition(",")[2].strip()  # those before it are delegates
            return self._chosen_by(gcloud, "auth/impersonate_service_account")._replace(account=target)
        if token := os.environ.get("CLOUDSDK_AUTH_ACCESS_TOKEN"):
            self.source, self.hint = (
                "CLOUDSDK_AUTH_ACCESS_TOKEN",
                "Renew or unset CLOUDSDK_AUTH_ACCESS_TOKEN.",
            )
            return _Grant(token.strip())
        if gcloud.value("auth/access_token_file"):
            return self._chosen_by(gcloud, "auth/access_token_file")
        if path := gcloud.value("auth/credential_file_override"):
            # Not borrowed: config-helper would store this file in place of the user's own gcloud login.
            self._name_source(gcloud, "auth/credential_file_override")
            return self._refreshed(self._load(Path(path), gcloud), request)
        if path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", ""):
            self.source = f"{path} (GOOGLE_APPLICATION_CREDENTIALS)"
            self.hint = "Point GOOGLE_APPLICATION_CREDENTIALS at a valid key file, or unset it."
            return self._refreshed(self._load(Path(path), gcloud), request)
        adc_file = config_dir() / "application_default_credentials.json"
        if not is_absent(adc_file):
            self.source, self.hint = f"{adc_file} (application default credentials)", _ADC_LOGIN
            return self._refreshed(self._load(adc_file, gcloud), request)
        logged_in = gcloud.value("core/account") and gcloud_is_installed()
        if not logged_in and on_compute_engine():
            from google.auth import compute_engine

            self.source = "this VM's service account"
            self.hint = (
                "Run: gcloud auth login, or give this VM a service account with the cloud-platform scope."
            )
            return self._refreshed(compute_engine.Credentials(), request)
        if not gcloud_is_installed():
            hint = f"Install the Google Cloud CLI. {_ADC_LOGIN}"
            raise CloudError(Failure.LOGIN, "No Google credentials were found.", hint)
        self.source, self.hint = f"gcloud's login (configuration {gcloud.name})", "Run: gcloud auth login"
        return self._borrowed()._replace(account=gcloud.value("core/account"))

    def _name_source(self, gcloud: GcloudConfig, prop: str) -> None:
        self.source = f"{prop} in {gcloud.get(prop)[1]}"
        self.hint = f"Check or unset {self.source}."

    def _chosen_by(self, gcloud: GcloudConfig, prop: str) -> _Grant:
        self._name_source(gcloud, prop)
        if not gcloud_is_installed():
            message = f"Only gcloud can follow {self.source}, and it is not on the PATH."
            raise CloudError(Failure.LOGIN, message, f"Install the Google Cloud CLI, or unset {prop}.")
        return self._borrowed()

    def _borrowed(self) -> _Grant:
        variables = Network(self._settings).gcloud_variables()
        was_refused = self.valid  # nothing else makes us ask again for a token that has time left
        return _Grant(*borrow_token(self._settings.configuration, variables, self.hint, renew=was_refused))

    def _load(self, path: Path, gcloud: GcloudConfig) -> Any:
        """Unlike google.auth.default(), this neither runs gcloud nor probes the metadata server."""
        try:
            # It warns about files from untrusted hands; this is the user's own.
            with warnings.catch_warnings(action="ignore"):
                # Given scopes here, it would look up an external account's project, past our proxy.
                credentials = google.auth.load_credentials_from_dict(json.loads(read_text(path)))[0]
            credentials = google.auth.credentials.with_scopes_if_required(credentials, _SCOPES)
        except (google.auth.exceptions.GoogleAuthError, *_SHAPE_ERRORS) as error:
            raise CloudError(
                Failure.LOGIN, f"{path} holds no Google credentials that work.", self.hint
            ) from error
        token_host, origin = gcloud.get("auth/token_host")
        if token_host:
            return _with_token_host(credentials, checked_endpoint(token_host, origin))
        return credentials

    def _refreshed(self, credentials: Any, request: Any) -> _Grant:
        try:
            credentials.refresh(request)
            account = _account_of(credentials)
        except google.auth.exceptions.GoogleAuthError as error:
            words = " ".join(part for part in error.args if isinstance(part, str)) or str(error)
            if "No access token" in words:
                raise _outage("its reply holds no token") from error
            cause = trace.without_passwords(one_line(words))[:500]
            unreached = google.auth.exceptions.TransportError
            if error.retryable or isinstance(error, unreached) or isinstance(error.__cause__, unreached):
                raise _outage(cause) from error
            raise CloudError(Failure.LOGIN, f"Your Google login failed: {cause}", self.hint) from error
        except _SHAPE_ERRORS as error:
            raise _outage("unreadable reply") from error
        if not isinstance(credentials.token, str):
            raise _outage("its reply holds no token")
        return _Grant(credentials.token, credentials.expiry, account, str(credentials.quota_project_id or ""))


def _outage(cause: str) -> CloudError:
    return CloudError(
        Failure.OUTAGE, f"Could not reach Google's login service: {cause}", "Check the network."
    )


def _with_token_host(credentials: Any, url: str) -> Any:
    """Only a user's login goes there: a key file names its own service."""
    if inner := getattr(credentials, "_source_credentials", None):  # of an impersonation; it has no setter
        credentials._source_credentials = _with_token_host(inner, url)
    elif hasattr(credentials, "rapt_token"):
        return credentials.with_token_uri(url)
    return credentials


def _account_of(credentials: Any) -> str:
    named = getattr(credentials, "service_account_email", "") or getattr(credentials, "account", "")
    if not named and (id_token := getattr(credentials, "id_token", None)):
        from google.auth import jwt  # loads cryptography

        named = jwt.decode(id_token, verify=False).get("email")  # it came with the token
    return str(named or "")
