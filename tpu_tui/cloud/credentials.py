"""Finding a login: an access token, else application default credentials, else gcloud's own."""

import json
import os
import shutil
import subprocess
import threading
import warnings
from datetime import UTC, datetime, timedelta
from typing import Any

import google.auth
import google.auth.credentials
import google.auth.exceptions

from tpu_tui.cloud.vm import on_compute_engine
from tpu_tui.errors import CloudError, Failure
from tpu_tui.gcloud_config import config_dir
from tpu_tui.settings import Settings
from tpu_tui.text import one_line

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ADC_LOGIN = "Run: gcloud auth application-default login"


class Login(google.auth.credentials.Credentials):
    """Looks for its source again at every refresh, so a long watch goes on once the user has logged in."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._settings = settings
        self._lock = threading.RLock()
        self.account = settings.account
        self.hint = _ADC_LOGIN

    def before_request(self, request: Any, method: str, url: str, headers: Any) -> None:
        with self._lock:  # parallel calls share one refresh
            super().before_request(request, method, url, headers)  # type: ignore[no-untyped-call]

    def refresh(self, request: Any) -> None:
        with self._lock:
            self._quota_project_id = self._settings.quota_project or None
            adc_file = config_dir() / "application_default_credentials.json"
            try:
                if token := os.environ.get("CLOUDSDK_AUTH_ACCESS_TOKEN"):
                    self.hint = "Renew or unset CLOUDSDK_AUTH_ACCESS_TOKEN."
                    self.token, self.expiry = token.strip(), None
                elif named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                    self.hint = "Point GOOGLE_APPLICATION_CREDENTIALS at a valid key file, or unset it."
                    self._adopt(_from_file(named), request)
                elif adc_file.is_file():
                    self.hint = _ADC_LOGIN
                    self._adopt(_from_file(str(adc_file)), request)
                elif on_compute_engine():
                    from google.auth import compute_engine

                    self.hint = f"Give this VM a service account with the cloud-platform scope. {_ADC_LOGIN}"
                    self._adopt(compute_engine.Credentials(), request)
                else:
                    self._borrow_from_gcloud()
            except google.auth.exceptions.GoogleAuthError as error:
                cause = one_line(str(error.args[0] if error.args else error))
                if error.retryable or isinstance(error, google.auth.exceptions.TransportError):
                    message = f"Could not reach Google's login service: {cause}"
                    raise CloudError(Failure.OUTAGE, message, "Check the network.") from error
                raise CloudError(Failure.LOGIN, f"Your Google login failed: {cause}", self.hint) from error

    def _adopt(self, source: Any, request: Any) -> None:
        source.refresh(request)
        self.token, self.expiry = source.token, source.expiry
        self._quota_project_id = self._quota_project_id or source.quota_project_id
        named = getattr(source, "service_account_email", "") or getattr(source, "account", "")
        self.account = named or self._settings.account

    def _borrow_from_gcloud(self) -> None:
        gcloud = shutil.which("gcloud")
        if gcloud is None:
            hint = f"Install the Google Cloud CLI. {_ADC_LOGIN}"
            raise CloudError(Failure.LOGIN, "No Google credentials were found.", hint)
        self.hint = "Run: gcloud auth login"
        argv = [gcloud, "config", "config-helper", "--format=json", "--min-expiry=10m", "--quiet"]
        try:
            result = subprocess.run(
                [*argv, f"--configuration={self._settings.configuration}"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=60,
                check=True,
            )
            credential = json.loads(result.stdout)["credential"]
            self.token, expiry = credential["access_token"], credential.get("token_expiry")
        except (subprocess.SubprocessError, OSError, ValueError, KeyError) as error:
            message = "No Google credentials were found, and gcloud is not logged in."
            raise CloudError(Failure.LOGIN, message, self.hint) from error
        until = datetime.fromisoformat(expiry) if expiry else datetime.now(UTC) + timedelta(minutes=10)
        self.expiry = until.replace(tzinfo=None)  # google-auth compares naive UTC times


def _from_file(path: str) -> Any:
    # Unlike google.auth.default(), this neither runs gcloud nor probes the metadata server. It warns
    # about files from untrusted hands; this is the user's own.
    with warnings.catch_warnings(action="ignore"):
        return google.auth.load_credentials_from_file(path, default_scopes=_SCOPES)[0]
