import pytest
import requests

from tests.sim.compute_client import ComputeClient
from tests.support.helpers import until


class Client:
    """Plain JSON calls; a path is relative to one zone."""

    def __init__(self, sim):
        self.sim = sim
        self.token = sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"]

    def call(self, method, path, body=None, zone="us-central2-b", version="v2", **query):
        url = f"{self.sim.url}{version}/projects/{self.sim.project}/locations/{zone}/{path}"
        headers = {"Authorization": f"Bearer {self.token}"}
        return requests.request(method, url, json=body, params=query, headers=headers, timeout=30).json()

    def finish(self, operation):
        path = "operations/" + operation["name"].rpartition("/")[2]
        return until(lambda: (latest := self.call("GET", path)).get("done") and latest)

    def create(self, name, **fields):
        return self.call("POST", "nodes", self.node(**fields), nodeId=name)

    def queue(self, name, naming=None, **fields):
        spec = {"parent": f"projects/{self.sim.project}/locations/us-central2-b", "node": self.node()}
        body = {"tpu": {"nodeSpec": [spec | (naming or {"nodeId": name})]}} | fields
        return self.call("POST", "queuedResources", body, queuedResourceId=name)

    @staticmethod
    def node(**fields):
        return {"acceleratorType": "v4-8", "runtimeVersion": "tpu-ubuntu2204-base"} | fields


@pytest.fixture
def api(sim):
    return Client(sim)


@pytest.fixture
def gce(sim):
    return ComputeClient(sim)
