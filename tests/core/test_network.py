"""Proxies, certificate authorities, services that are off, and the trace."""

import base64
import json
import re

import pytest

from tests.core.loopback_servers import answering, configure_gcloud, proxy
from tests.support.helpers import run_cli
from tests.support.scenes import ZONE, ended, session, start_job
from tpu_tui.cloud.tpu_api.source import SshAccess
from tpu_tui.errors import BadInput, CloudError
from tpu_tui.model import Ref

REF = Ref(ZONE, "a")


def proxy_section(port, kind="http", address="127.0.0.1"):
    return f"[proxy]\ntype = {kind}\naddress = {address}\nport = {port}\n"


def read_and_list():
    cloud = session().cloud
    return [cloud.node(REF).tpu] == cloud.listing("node", "-")[0]


def log_in_with(monkeypatch, file):
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))


def test_calls_listings_and_logins_take_gclouds_proxy_and_ca_file(sim, monkeypatch):
    sim.add_node("a")
    log_in_with(monkeypatch, sim.user_file())
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # gcloud's own setting wins over these
    monkeypatch.setenv("no_proxy", "*")
    url, ca_file = sim.https_url, sim.ca_file
    with proxy() as (port, seen):
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", url)
        by_proxy = proxy_section(port) + "username = me\npassword = p@ss/w:rd%\n"
        configure_gcloud(by_proxy)
        with pytest.raises(CloudError, match="custom_ca_certs_file"):
            read_and_list()
        seen.clear()
        monkeypatch.setenv("CLOUDSDK_AUTH_TOKEN_HOST", f"{url}token")
        configure_gcloud(f"{by_proxy}[core]\ncustom_ca_certs_file = {ca_file}\n")
        assert read_and_list()
    assert [head.split()[0] for head in seen] == ["CONNECT"] * 2  # one for logins, one for the rest
    assert all(base64.b64encode(b"me:p@ss/w:rd%").decode() in head for head in seen)


@pytest.mark.parametrize("kind", ["http", "http_no_tunnel", "socks5"])
def test_the_proxy_can_come_from_variables(sim, monkeypatch, kind):
    sim.add_node("a")
    with proxy() as (port, seen):
        for key, value in {"TYPE": kind, "ADDRESS": "127.0.0.1", "PORT": str(port)}.items():
            monkeypatch.setenv(f"CLOUDSDK_PROXY_{key}", value)
        assert session().cloud.node(REF)
    assert seen[0].startswith("\x05" if kind == "socks5" else "GET http://")


def test_plain_http_never_takes_a_proxy_on_another_machine(sim, monkeypatch):
    sim.add_node("a")
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:3128")
    assert read_and_list()
    configure_gcloud(proxy_section(3128, address="proxy.invalid"))
    assert read_and_list()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[proxy]\naddress = 127.0.0.1\n", "all of proxy/type"),
        (proxy_section(9, "ftp"), "not one of"),
        (proxy_section("many"), "no port"),
        ("[core]\ncustom_ca_certs_file = missing.pem\n", "certificates from missing.pem"),
    ],
)
def test_a_network_setting_that_cannot_work_is_named(sim, text, words):
    configure_gcloud(text)
    with pytest.raises(BadInput, match=words):
        read_and_list()


def test_beside_a_local_tpu_api_other_services_are_off(sim, monkeypatch):
    sim.add_node("a")
    monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE")
    monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN")
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "me@example.com")
    with proxy() as (port, seen):  # which would see, and refuse, whatever was meant for Google
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
        cloud = session().cloud
        tpu = cloud.node(REF).tpu
        assert SshAccess(cloud).authorize(tpu, "me", "ssh-ed25519 AAAA", add=True) == "me"
        sim.update_node("a", metadata={"enable-oslogin": "true"})
        with pytest.raises(CloudError, match=r"oslogin\.googleapis\.com is off"):
            SshAccess(cloud).authorize(tpu, "me", "ssh-ed25519 AAAA", add=True)
        log_in_with(monkeypatch, sim.user_file())
        monkeypatch.delenv("CLOUDSDK_AUTH_TOKEN_HOST")
        with pytest.raises(CloudError, match=r"oauth2\.googleapis\.com is off"):
            read_and_list()
    assert not seen


@pytest.mark.slow
def test_the_trace_has_every_request_and_no_secret(sim, monkeypatch):
    sim.add_node("a", metadata={"startup-script": "export HF=canary-1\n", "pin": "canary"})
    key = sim.service_account_file()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(sim.ca_file))
    log_in_with(monkeypatch, sim.impersonation_file("bot@example.com", key))
    with proxy() as (port, _):
        configure_gcloud(proxy_section(port) + "username = me\npassword = canary-2\n")
        listing = run_cli("--log-http", "list").stderr
        assert len(re.findall(r"(GET|POST) http\S+ 200 \d+ ms", listing)) == len(sim.requests) == 6
        job = start_job("recreate", f"{ZONE}/a", "--log-http")
        assert ended(job).status == "done"
    output = job.output_file.read_text()
    assert re.search(r'POST \S+nodeId=a 200 .*\n  > .*"startup-script": "<hidden>"', output)
    assert '"acceleratorType": "v4-8"' in listing
    assert not re.search("canary|issued-|eyJ|PRIVATE", listing + output)
    assert "GET" not in run_cli("config", "list").stderr


@pytest.mark.slow
@pytest.mark.parametrize("status", [200, 400, 502])
@pytest.mark.parametrize(
    "wrap", [str, lambda text: {"error": {"code": 400, "message": text}}, lambda text: [text]]
)
def test_a_reply_that_quotes_a_secret_is_traced_without_it(monkeypatch, status, wrap):
    def answer(request):
        if request.path.startswith(f"/v2/projects/p/locations/{ZONE}/nodes?"):
            node = {"name": f"projects/p/locations/{ZONE}/nodes/a", "metadata": {"k": "x='canary-1'\n"}}
            return 200, {"nodes": [node]}
        if "queuedResources" in request.path:
            return 200, {}
        return status, wrap(f"bad {json.dumps('canary-1')} from {request.headers['Authorization']}")

    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", "ya29.canary-2")
    with answering(answer) as port:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", f"http://127.0.0.1:{port}/")
        said = run_cli("describe", "a", "--zone", ZONE, "--project=p", "--log-http", code=1).stderr
    assert re.search(rf"nodes/a {status} ", said)
    assert "canary" not in said
