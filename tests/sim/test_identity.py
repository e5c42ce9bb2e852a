import json
import os
import subprocess

import pytest
import requests
from google.auth import impersonated_credentials
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2 import credentials, service_account

from tests.support.helpers import need
from tpu_tui.sim import Simulator

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
ROBOT = "robot@demo-project.iam.gserviceaccount.com"
NODES = "v2/projects/demo-project/locations/us-central2-b/nodes"
IMPERSONATE = f"iamcredentials/v1/projects/-/serviceAccounts/{ROBOT}:generateAccessToken"


def key(path, token_uri, scopes=SCOPES):
    info = json.loads(path.read_text()) | {"token_uri": token_uri}
    return service_account.Credentials.from_service_account_info(info, scopes=scopes)


def user(path, token_uri):
    return credentials.Credentials.from_authorized_user_file(path).with_token_uri(token_uri)


def lists_as(sim, login):
    assert AuthorizedSession(login).get(sim.url + NODES).ok
    return sim.requests[-1].account


def test_each_kind_of_login_acts_as_its_own_account(sim, monkeypatch):
    token_uri, key_file = f"{sim.url}token", sim.service_account_file()
    assert lists_as(sim, key(key_file, token_uri)) == "simulator@demo-project.iam.gserviceaccount.com"
    assert lists_as(sim, user(sim.user_file("ada@example.com"), token_uri)) == "ada@example.com"
    info = json.loads(sim.impersonation_file(ROBOT, key_file).read_text())
    login = impersonated_credentials.Credentials.from_impersonated_service_account_info(info, SCOPES)
    with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
        login.refresh(Request())
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(sim.ca_file))
    assert lists_as(sim, login) == ROBOT


def test_a_token_needs_a_scope(sim):
    with pytest.raises(RefreshError, match="invalid_scope"):
        key(sim.service_account_file(), f"{sim.url}token", scopes=None).refresh(Request())
    owner = AuthorizedSession(credentials.Credentials(sim.token()))
    assert owner.post(sim.url + IMPERSONATE, json={"scope": []}).status_code == 400


def test_a_vms_default_scopes_are_not_enough(sim, api):
    api.token = sim.token("vm@example.com", ["https://www.googleapis.com/auth/devstorage.read_only"])
    error = api.call("GET", "nodes")["error"]
    assert (error["code"], error["details"][0]["reason"]) == (403, "ACCESS_TOKEN_SCOPE_INSUFFICIENT")


def test_the_api_is_disabled_by_quota_project(sim):
    sim.api_disabled_in.add("billed")
    assert lists_as(sim, user(sim.user_file(), f"{sim.url}token"))
    billed = AuthorizedSession(user(sim.user_file(quota_project="billed"), f"{sim.url}token"))
    (detail,) = billed.get(sim.url + NODES).json()["error"]["details"]
    assert (detail["reason"], detail["metadata"]["consumer"]) == ("SERVICE_DISABLED", "projects/billed")


@pytest.mark.slow
def test_gcloud_impersonates(sim):
    command = [need("gcloud"), "compute", "tpus", "tpu-vm", "list", "--zone=us-central2-b"]
    env = os.environ | {"CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT": ROBOT}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {(each.verb, each.account) for each in sim.requests} == {
        ("impersonate", "owner@example.com"),
        ("list", ROBOT),
    }


def test_every_route_needs_this_simulators_secret(sim, tmp_path):
    sim.add_node("a")
    routes = [
        ("GET", NODES),
        ("DELETE", f"{NODES}/a"),
        ("POST", f"{NODES}/a:getGuestAttributes"),
        ("GET", "compute/v1/projects/demo-project"),
        ("POST", "oslogin/v1/users/me:importSshPublicKey"),
        ("POST", IMPERSONATE),
        ("POST", "simulator/preempt"),
        ("GET", "nowhere"),
    ]
    with Simulator(tmp_path / "other") as other:
        for token in ("", "simulator-token", other.env["CLOUDSDK_AUTH_ACCESS_TOKEN"], other.token()):
            headers = {"Authorization": f"Bearer {token}"}
            replies = [requests.request(method, sim.url + path, headers=headers) for method, path in routes]
            assert {reply.status_code for reply in replies} == {401}


def test_tokens_go_only_to_holders_of_this_simulators_files(sim, tmp_path):
    token_uri = f"{sim.url}token"
    own = [sim.root, sim.service_account_file(), sim.user_file()]
    assert [path.stat().st_mode & 0o077 for path in own] == [0, 0, 0]
    with Simulator(tmp_path / "other") as other:
        for login in (key(other.service_account_file(), token_uri), user(other.user_file(), token_uri)):
            with pytest.raises(RefreshError, match="invalid_grant"):
                login.refresh(Request())
    for form in ({}, {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": "a.b.c"}):
        assert requests.post(token_uri, data=form).status_code == 400
