import requests

from tests.support.helpers import until

ZONE = "zones/us-east1-d"
REGION = "regions/us-east1"
IMAGE = "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
BOOT = {"boot": True, "autoDelete": True, "initializeParams": {"sourceImage": IMAGE}}
PROPERTIES = {
    "machineType": "ct6e-standard-4t",
    "disks": [BOOT],
    "networkInterfaces": [{"accessConfigs": [{"name": "external-nat"}]}],
    "scheduling": {"onHostMaintenance": "TERMINATE"},
}


class ComputeClient:
    """Plain JSON calls; a path is relative to the project."""

    def __init__(self, sim, token=None):
        self.base = f"{sim.url}compute/v1/projects/{sim.project}/"
        self.headers = {"Authorization": f"Bearer {token or sim.env['CLOUDSDK_AUTH_ACCESS_TOKEN']}"}

    def call(self, method, path, body=None, headers=None, **query):
        headers = self.headers | (headers or {})
        reply = requests.request(
            method, self.base + path, json=body, params=query, headers=headers, timeout=30
        )
        return reply.json()

    def finish(self, operation):
        assert "selfLink" in operation, operation
        path = operation["selfLink"].split("/", 7)[7]
        return until(lambda: (latest := self.call("POST", f"{path}/wait"))["status"] == "DONE" and latest)

    def create(self, name, query=None, **fields):
        body = PROPERTIES | {"name": name, "machineType": f"{ZONE}/machineTypes/ct6e-standard-4t"} | fields
        return self.call("POST", f"{ZONE}/instances", body, **query or {})

    def create_slice(self, name, **fields):
        self.call("POST", "global/instanceTemplates", {"name": "t", "properties": PROPERTIES})
        workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": "4x4"}
        self.call("POST", f"{REGION}/resourcePolicies", {"name": "w", "workloadPolicy": workload})
        body = {
            "name": name,
            "instanceTemplate": "global/instanceTemplates/t",
            "resourcePolicies": {"workloadPolicy": f"{REGION}/resourcePolicies/w"},
            "targetSize": 4,
            "targetSizePolicy": {"mode": "BULK"},
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        }
        return self.call("POST", f"{ZONE}/instanceGroupManagers", body | fields)


def reason(reply):
    return reply["error"]["code"], reply["error"]["errors"][0]["reason"]


def names(resources):
    return [each["name"] for each in resources]
