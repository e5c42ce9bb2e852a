import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.helpers import need, run_cli
from tests.support.scenes import ZONE, calls, listed, session


@pytest.fixture
def no_token(sim, monkeypatch):
    sim.add_node("mine")
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    folder = Path(os.environ["CLOUDSDK_CONFIG"])
    (folder / "configurations").mkdir(parents=True)
    return folder


def test_project_and_zone_come_from_gclouds_files(sim, no_token, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    monkeypatch.setenv("PATH", "")
    (no_token / "active_config").write_text("work\n")
    (no_token / "configurations/config_work").write_text(f"[core]\nproject = one\n[compute]\nzone = {ZONE}\n")
    (no_token / "configurations/config_other").write_text("[core]\nproject = two\n")
    assert (session().settings.project, session().settings.zone) == ("one", ZONE)
    assert run_cli("config", "get", "project", "--configuration", "other").stdout == "two\n"
    assert "configurations list" in run_cli("list", "--configuration", "nope", code=2).stderr


def test_default_credentials_are_refreshed_when_they_expire(sim, no_token):
    shutil.copy(sim.service_account_file(), no_token / "application_default_credentials.json")
    mine = session()
    assert mine.fleet().tpus
    issued = len(calls(sim, "token"))
    sim.expire_tokens()
    assert not mine.fleet().failures
    assert len(calls(sim, "token")) > issued


def test_gclouds_own_login_is_borrowed(sim, no_token, tmp_path):
    need("gcloud")
    (tmp_path / "token").write_text(sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"])
    (no_token / "configurations/config_default").write_text(f"[auth]\naccess_token_file = {tmp_path}/token\n")
    assert list(listed()) == ["mine"]


def test_a_vm_uses_its_own_account_and_a_laptop_never_asks(sim, no_token, monkeypatch):
    asked = []

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            token = {"access_token": sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"], "expires_in": 3600}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(token | {"email": "vm@example.com", "scopes": []}).encode())

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PATH", "")
        assert "application-default login" in run_cli("list", code=1).stderr
        assert not asked
        monkeypatch.delenv("NO_GCE_CHECK")
        assert list(listed()) == ["mine"]
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ("api_disabled", "gcloud services enable tpu.googleapis.com --project=demo-project"),
        ("permission", "--role=roles/tpu.admin"),
        ("unauthenticated", "CLOUDSDK_AUTH_ACCESS_TOKEN"),
        ("rate_limit", "Wait a minute"),
        ("outage", "Check the network"),
    ],
)
def test_each_obstacle_names_its_fix(sim, fault, fix):
    sim.fail(fault, times=None)
    assert fix in run_cli("list", code=1).stderr
    assert len(sim.requests) < 10
    assert fix in run_cli("doctor", code=1).stdout


def test_no_project_names_the_fix():
    assert "tpu-tui config set project" in run_cli("list", code=2).stderr


def test_a_token_is_never_sent_in_the_clear(monkeypatch):
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "http://tpu.invalid/")
    assert "https://" in run_cli("config", "list", code=2).stderr
