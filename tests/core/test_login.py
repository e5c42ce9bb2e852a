import json
import os
import shutil
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.core.loopback_servers import answering, configure_gcloud
from tests.support.helpers import need, run_cli
from tests.support.scenes import ZONE, calls, ended, listed, session, start_job
from tpu_tui.errors import CloudError, Failure
from tpu_tui.sim.tls import server_context

BOT = "bot@demo-project.iam.gserviceaccount.com"
KEY_OWNER = "simulator@demo-project.iam.gserviceaccount.com"


@pytest.fixture
def no_token(sim, monkeypatch):
    sim.add_node("mine")
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.delenv("CLOUDSDK_CORE_ACCOUNT", raising=False)
    folder = Path(os.environ["CLOUDSDK_CONFIG"])
    (folder / "configurations").mkdir(parents=True)
    return folder


@pytest.mark.slow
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


@pytest.mark.slow
def test_gclouds_own_login_is_borrowed(sim, no_token, tmp_path):
    need("gcloud")
    (tmp_path / "token").write_text(sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"])
    (no_token / "configurations/config_default").write_text(f"[auth]\naccess_token_file = {tmp_path}/token\n")
    assert list(listed()) == ["mine"]


@pytest.mark.slow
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
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PATH", "")
        assert "application-default login" in run_cli("list", code=1).stderr
        assert not asked
        monkeypatch.delenv("NO_GCE_CHECK")
        assert list(listed()) == ["mine"]
        server.shutdown()


@pytest.mark.slow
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


@pytest.mark.slow
def test_no_project_names_the_fix():
    assert "tpu-tui config set project" in run_cli("list", code=2).stderr


@pytest.mark.slow
def test_a_token_is_never_sent_in_the_clear(monkeypatch):
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "http://tpu.invalid/")
    assert "https://" in run_cli("config", "list", code=2).stderr


def acting_as(sim):
    """Who the API sees, and who we say that we are to OS Login."""
    cloud = session().cloud
    claimed = cloud.account()
    cloud.zones()
    return sim.requests[-1].account, claimed


@pytest.fixture
def adc(sim, no_token):
    """Default credentials of user@example.com."""
    return Path(shutil.copy(sim.user_file(), no_token / "application_default_credentials.json"))


@pytest.fixture
def stand_in_gcloud(sim, tmp_path, monkeypatch):
    """Answers like config-helper with a token of gcloud@example.com, and notes its arguments in `asked`."""
    program = tmp_path / "sdk/bin/gcloud"
    program.parent.mkdir(parents=True)
    answer = json.dumps({"credential": {"access_token": sim.token("gcloud@example.com")}})
    program.write_text(f"#!/bin/sh\necho \"$*\" >>{tmp_path}/asked\necho '{answer}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    return program


@pytest.mark.slow
def test_a_key_and_an_impersonated_login_ask_for_a_scope(sim, no_token, monkeypatch):
    key = sim.service_account_file()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(sim.ca_file))
    for file, account in ((key, KEY_OWNER), (sim.impersonation_file(BOT, key), BOT)):
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        assert acting_as(sim) == (account, account)
    assert f"{BOT}, from {file} (GOOGLE_APPLICATION_CREDENTIALS)" in run_cli("doctor").stdout


def test_an_external_account_logs_in(sim, no_token, tmp_path, monkeypatch):
    (tmp_path / "subject").write_text("from-another-cloud")
    asked = []

    def exchange(request):
        asked.append(request.body.decode())
        return 200, {"access_token": sim.token("pool@example.com"), "expires_in": 3600}

    with answering(exchange) as port:
        file = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/g/workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://127.0.0.1:{port}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (no_token / "application_default_credentials.json").write_text(json.dumps(file))
        assert acting_as(sim)[0] == "pool@example.com"
    assert len(asked) == 1 and "cloud-platform" in asked[0]


def test_an_x509_account_shows_its_certificate(sim, no_token, tmp_path, monkeypatch):
    theirs, ours, config = tmp_path / "server.pem", tmp_path / "workload.pem", tmp_path / "certificate.json"
    tls = server_context(theirs)
    server_context(ours)
    tls.load_verify_locations(ours)
    tls.verify_mode = ssl.CERT_REQUIRED
    workload = {"cert_path": str(ours), "key_path": str(ours.with_suffix(".key"))}
    config.write_text(json.dumps({"cert_configs": {"workload": workload}}))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(theirs))
    token = {"access_token": sim.token("pool@example.com"), "expires_in": 3600}
    with answering(lambda _: (200, token), tls) as port:
        file = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/g/workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:mtls",
            "token_url": f"https://127.0.0.1:{port}/token",
            "credential_source": {"certificate": {"certificate_config_location": str(config)}},
        }
        (no_token / "application_default_credentials.json").write_text(json.dumps(file))
        assert acting_as(sim)[0] == "pool@example.com"


@pytest.mark.slow
def test_real_gcloud_lends_the_identity_that_it_impersonates(sim, adc):
    need("gcloud")
    key = sim.service_account_file()
    configure_gcloud(f"[auth]\ncredential_file_override = {key}\nimpersonate_service_account = {BOT}\n")
    assert acting_as(sim) == (BOT, BOT)


def test_an_override_file_comes_first_and_leaves_gclouds_login_alone(sim, adc, stand_in_gcloud, tmp_path):
    key = sim.service_account_file()
    configure_gcloud(f"[core]\naccount = me@example.com\n[auth]\ncredential_file_override = {key}\n")
    assert acting_as(sim) == (KEY_OWNER, KEY_OWNER)
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize("prop", ["impersonate_service_account", "access_token_file"])
def test_gclouds_choice_comes_first_wherever_it_is_set(sim, adc, stand_in_gcloud, monkeypatch, prop):
    assert acting_as(sim)[0] == "user@example.com"
    variable, installation = f"CLOUDSDK_AUTH_{prop.upper()}", stand_in_gcloud.parents[1] / "properties"
    for file in (installation, configure_gcloud("")):
        file.write_text(f"[auth]\n{prop} = x\n")
        assert acting_as(sim)[0] == "gcloud@example.com"
        with monkeypatch.context() as shell:
            shell.setenv(variable, "")
            assert acting_as(sim)[0] == "user@example.com"
        file.unlink()
    monkeypatch.setenv(variable, "x")
    assert acting_as(sim)[0] == "gcloud@example.com"
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CloudError, match=f"Only gcloud can follow auth/{prop} in {variable}"):
        acting_as(sim)


@pytest.mark.slow
def test_a_job_acts_as_the_configuration_that_started_it(sim, adc, stand_in_gcloud, tmp_path):
    configure_gcloud(f"[auth]\nimpersonate_service_account = go-between@example.com,{BOT}\n", "work")
    assert ended(start_job("delete", "mine", "--configuration=work")).status == "done"
    assert {request.account for request in sim.requests} == {"gcloud@example.com"}
    assert all("--configuration=work" in line for line in (tmp_path / "asked").read_text().splitlines())
    said = run_cli("doctor", "--configuration=work").stdout
    assert f" {BOT}, from auth/impersonate_service_account in gcloud configuration work" in said


def test_a_refused_token_makes_gcloud_fetch_a_new_one(sim, no_token, stand_in_gcloud, tmp_path):
    cloud = session().cloud
    with ThreadPoolExecutor(20) as threads:
        assert all(threads.map(lambda _: cloud.zones(), range(20)))
    sim.fail("unauthenticated")
    assert cloud.zones()
    asked = (tmp_path / "asked").read_text().splitlines()
    assert ["--force-auth-refresh" in line for line in asked] == [False, True]


def test_gclouds_reason_is_passed_on(sim, no_token, stand_in_gcloud):
    words = "ERROR: (gcloud.config.config-helper) Reauthentication failed. cannot prompt"
    stand_in_gcloud.write_text(f"#!/bin/sh\necho '{words}' >&2\nexit 1\n")
    with pytest.raises(CloudError, match=r"log in: Reauthentication failed\. cannot prompt"):
        acting_as(sim)


@pytest.mark.slow
def test_on_a_vm_gclouds_login_comes_first(sim, no_token, stand_in_gcloud, monkeypatch):
    token = sim.token("vm@example.com", ["https://www.googleapis.com/auth/devstorage.read_only"])
    reply = {"access_token": token, "expires_in": 3600, "email": "vm@example.com", "scopes": []}
    with answering(lambda _: (200, reply)) as port:
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{port}")
        monkeypatch.delenv("NO_GCE_CHECK")
        said = run_cli("zones", code=1).stderr
        assert ("scope" in said, "this VM's service account" in said, "tpu.admin" in said) == (
            True,
            True,
            False,
        )
        configure_gcloud("[core]\naccount = gcloud@example.com\n")
        assert acting_as(sim) == ("gcloud@example.com", "gcloud@example.com")


def test_a_disabled_api_is_named_in_the_quota_project(sim, adc, monkeypatch):
    shutil.copy(sim.user_file(quota_project="payer"), adc)
    sim.api_disabled_in.add("payer")
    with pytest.raises(CloudError, match=r"enable tpu\.googleapis\.com --project=payer"):
        session().fleet()
    monkeypatch.setenv("CLOUDSDK_BILLING_QUOTA_PROJECT", "CURRENT_PROJECT")
    assert session().fleet().tpus


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff\x00",
        b'{"type": "service_account"}',
        b'{"type": "external_account"}',
        b'{"type": 1}',
        None,
    ],
)
def test_a_broken_credentials_file_is_named(sim, adc, content):
    adc.unlink()
    adc.mkdir() if content is None else adc.write_bytes(content)
    with pytest.raises(CloudError, match=adc.name) as raised:
        acting_as(sim)
    assert raised.value.kind is Failure.LOGIN


def test_a_token_that_cannot_be_sent_is_not_shown(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", "canary\nwrapped…")
    with pytest.raises(CloudError, match="not an access token") as raised:
        acting_as(sim)
    assert "canary" not in str(raised.value)
