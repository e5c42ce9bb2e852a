"""Which verb each of Compute Engine's methods and paths stands for."""

_ROOT = "/compute/v1/projects/(?P<project>[^/]+)"
_NAME = "(?P<name>[^/]+)"
_ZONAL = f"{_ROOT}/zones/(?P<zone>[^/]+)"
_REGIONAL = f"{_ROOT}/regions/[^/]+"
_PLACED = f"{_ROOT}/(zones/(?P<zone>[^/]+)|regions/[^/]+)"
_ANYWHERE = f"{_ROOT}/(zones/(?P<zone>[^/]+)|regions/[^/]+|global)"
_INSTANCE = f"{_ZONAL}/instances/{_NAME}"
_GROUP = f"{_PLACED}/instanceGroupManagers/{_NAME}"


def _collection(one: str, many: str, scope: str, collection: str) -> list[tuple[str, str]]:
    return [
        (f"list_{many}", f"GET {_ROOT}/aggregated/{collection}"),
        (f"list_{many}", f"GET {scope}/{collection}"),
        (f"get_{one}", f"GET {scope}/{collection}/{_NAME}"),
        (f"create_{one}", f"POST {scope}/{collection}"),
        (f"delete_{one}", f"DELETE {scope}/{collection}/{_NAME}"),
    ]


ROUTES = (
    *_collection("instance", "instances", _ZONAL, "instances"),
    *_collection("group", "groups", _PLACED, "instanceGroupManagers"),
    *_collection("template", "templates", f"{_ROOT}/(global|regions/[^/]+)", "instanceTemplates"),
    *_collection("policy", "policies", _REGIONAL, "resourcePolicies"),
    *_collection("disk", "disks", _ZONAL, "disks"),
    ("list_addresses", f"GET {_REGIONAL}/addresses"),
    ("set_labels", f"POST {_INSTANCE}/setLabels"),
    ("set_metadata", f"POST {_INSTANCE}/setMetadata"),
    ("set_deletion_protection", f"POST {_INSTANCE}/setDeletionProtection"),
    ("set_disk_auto_delete", f"POST {_INSTANCE}/setDiskAutoDelete"),
    ("reset_instance", f"POST {_INSTANCE}/reset"),
    ("stop_instance", f"POST {_INSTANCE}/(stop|suspend)"),
    ("start_instance", f"POST {_INSTANCE}/(start|resume)"),
    ("instance_attributes", f"GET {_INSTANCE}/getGuestAttributes"),
    ("resize_group", f"POST {_GROUP}/resize"),
    ("update_group", f"PATCH {_GROUP}"),
    ("update_group", f"POST {_GROUP}/((recreate|delete|stop|start)Instances|setInstanceTemplate)"),
    ("list_members", f"POST {_GROUP}/listManagedInstances"),
    ("list_errors", f"GET {_GROUP}/listErrors"),
    ("set_project_metadata", f"POST {_ROOT}/setCommonInstanceMetadata"),
    ("compute_operation", f"GET {_ANYWHERE}/operations/{_NAME}"),
    ("compute_operation", f"POST {_ANYWHERE}/operations/{_NAME}/wait"),
    ("list_operations", f"GET {_ANYWHERE}/operations"),
    ("list_operations", f"GET {_ROOT}/aggregated/operations"),
    ("compute_catalog", f"GET {_ROOT}/(zones(/(?P<zone>[^/]+))?|aggregated/machineTypes)"),
    ("compute_catalog", f"GET {_ZONAL}/machineTypes(/{_NAME})?"),
    ("compute_catalog", f"GET {_PLACED}/(autoscalers|instanceGroups)"),
    ("get_image", f"GET {_ROOT}/(global/images(/family)?|zones/[^/]+/imageFamilyViews)/{_NAME}"),
    ("compute_unknown", f"[A-Z]+ {_ROOT}/.*"),
)
VERBS = tuple(dict.fromkeys(verb for verb, _ in ROUTES))
GETS = tuple(verb for verb in VERBS if verb.startswith("get_"))
LISTS = tuple(verb for verb in VERBS if verb.startswith("list_"))
CREATES = ("create_instance", "create_group", "resize_group")  # the calls that ask for capacity
_OTHER_READS = ("instance_attributes", "compute_operation", "compute_catalog", "compute_unknown")
CHANGES = tuple(verb for verb in VERBS if verb not in (*GETS, *LISTS, *_OTHER_READS))
