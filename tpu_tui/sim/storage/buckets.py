"""Buckets, their objects, and who may touch them. Callers hold the cloud's lock."""

import base64
import functools
import hashlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tpu_tui.sim.compute.errors import ComputeError as StorageError  # the two refuse in one shape
from tpu_tui.sim.identity import OWNER
from tpu_tui.sim.records import PROJECT_NUMBER, Json, merged

_READING = {"objects.get", "objects.list"}
_USING = _READING | {"objects.create", "objects.delete", "objects.update"}
ROLES = {
    "roles/storage.objectViewer": _READING,
    "roles/storage.objectCreator": {"objects.create"},
    "roles/storage.objectUser": _USING,
    "roles/storage.objectAdmin": _USING,
    "roles/storage.admin": _USING
    | {"buckets.get", "buckets.delete", "buckets.getIamPolicy", "buckets.setIamPolicy"},
}
_LOCATION_TYPES = {
    "multi-region": r"US|EU|ASIA",
    "dual-region": r"ASIA1|EUR[4578]|NAM4",
    "region": r"[A-Z]+-[A-Z]+[0-9]+",
}
_WRITABLE = ("contentType", "cacheControl", "contentDisposition", "contentEncoding", "contentLanguage")
_MOST_METADATA_BYTES = 8192


def invalid(message: str) -> StorageError:
    return StorageError(400, "invalid", message)


@dataclass
class Object:
    content: bytes
    data: Json  # but for its links, which depend on how the simulator was reached


@dataclass
class Bucket:
    data: Json
    objects: dict[str, Object] = field(default_factory=dict)
    grants: dict[tuple[str, str], float] = field(default_factory=dict)  # when each role and member was given
    policy_version: int = 1
    written: dict[str, float] = field(default_factory=dict)  # when each name last changed

    @property
    def name(self) -> str:
        return str(self.data["name"])

    def object(self, name: str, conditions: Mapping[str, str]) -> Object:
        """A missing object is missing whatever the conditions say."""
        found = self.objects.get(name)
        if not found or conditions.get("generation", found.data["generation"]) != found.data["generation"]:
            raise StorageError(404, "notFound", f"No such object: {self.name}/{name}")
        require_conditions(found, conditions)
        return found


class Buckets:
    """Its public attributes may be changed at any time."""

    def __init__(self) -> None:
        self.by_name: dict[str, Bucket] = {}
        self.grant_delay = 0.0  # seconds until a new role counts; Google takes about a minute
        self.write_gap = 0.0  # a name that changes again sooner gets 429; Google allows once a second
        self._generation = 0

    def create(self, body: Json) -> Bucket:
        name, location = str(body.get("name")), str(body.get("location", "US")).upper()
        if not re.fullmatch(r"(?!goog)[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", name):
            raise invalid(f"Invalid bucket name: '{name}'")
        if name in self.by_name:
            raise StorageError(409, "conflict", "The requested bucket name is not available.")
        kind = next((kind for kind, form in _LOCATION_TYPES.items() if re.fullmatch(form, location)), None)
        pair = [str(each).upper() for each in body.get("customPlacementConfig", {}).get("dataLocations", ())]
        if not kind or (pair and (kind != "multi-region" or len(pair) != 2)):
            raise invalid("The specified location constraint is not valid.")
        data = {"kind": "storage#bucket", "id": name, "name": name, "projectNumber": PROJECT_NUMBER}
        data |= {"metageneration": "1", "storageClass": "STANDARD", "timeCreated": _now(), "updated": _now()}
        place = {"location": location, "locationType": "dual-region" if pair else kind}
        placement = {"customPlacementConfig": {"dataLocations": pair}} if pair else {}
        self.by_name[name] = Bucket({**data, **place, **placement})
        return self.by_name[name]

    def bucket(self, name: str, account: str, permission: str) -> Bucket:
        if name not in self.by_name:
            raise StorageError(404, "notFound", "The specified bucket does not exist.")
        bucket, now = self.by_name[name], time.monotonic()
        members = (member_of(account), "allUsers", "allAuthenticatedUsers")
        if account == OWNER or any(
            member in members and permission in ROLES[role] and now >= given + self.grant_delay
            for (role, member), given in bucket.grants.items()
        ):
            return bucket
        raise denied(account, permission)

    def write(self, bucket: Bucket, body: Json, content: bytes, conditions: Mapping[str, str]) -> Object:
        name = str(body.get("name", ""))
        if not 0 < len(name.encode()) <= 1024 or name in (".", "..") or re.search(r"[\r\n]", name):
            raise invalid("The specified object name is not valid.")
        require_conditions(bucket.objects.get(name), conditions)
        hashes = {"md5Hash": hashlib.md5(content).digest(), "crc32c": _crc32c(content).to_bytes(4)}
        written = {key: base64.b64encode(digest).decode() for key, digest in hashes.items()}
        if any(body.get(key, value) != value for key, value in written.items()):
            raise invalid("A provided hash doesn't match the calculated one.")
        editable = _edited({}, body)
        self._pace(bucket, name)
        self._generation = max(self._generation + 1, time.time_ns() // 1000)
        generation, now = str(self._generation), _now()
        data = {"kind": "storage#object", "id": f"{bucket.name}/{name}/{generation}", "name": name}
        data |= {"bucket": bucket.name, "generation": generation, "metageneration": "1"}
        data |= {"size": str(len(content)), "storageClass": "STANDARD", "timeCreated": now, "updated": now}
        bucket.objects[name] = Object(content, data | written | editable)
        return bucket.objects[name]

    def patch(self, bucket: Bucket, name: str, body: Json, conditions: Mapping[str, str]) -> Object:
        found = bucket.object(name, conditions)
        edited = _edited(found.data, body)
        self._pace(bucket, name)
        found.data = edited | {"metageneration": str(int(edited["metageneration"]) + 1), "updated": _now()}
        return found

    def delete(self, bucket: Bucket, name: str, conditions: Mapping[str, str]) -> None:
        bucket.object(name, conditions)
        self._pace(bucket, name)
        del bucket.objects[name]

    def _pace(self, bucket: Bucket, name: str) -> None:
        if name in bucket.written and time.monotonic() - bucket.written[name] < self.write_gap:
            message = (
                f"The object {bucket.name}/{name} exceeded the rate limit for object mutation operations."
            )
            raise StorageError(429, "rateLimitExceeded", message)
        bucket.written[name] = time.monotonic()


def member_of(account: str) -> str:
    return f"{'serviceAccount' if account.endswith('.gserviceaccount.com') else 'user'}:{account}"


def denied(account: str, permission: str) -> StorageError:
    message = (
        f"{account} does not have storage.{permission} access to the Google Cloud Storage bucket. "
        f"Permission 'storage.{permission}' denied on resource (or it may not exist)."
    )
    return StorageError(403, "forbidden", message)


def require_conditions(found: Object | None, conditions: Mapping[str, str]) -> None:
    """An object that is absent has generation 0, and fails every other condition."""
    for key in ("Generation", "Metageneration"):
        actual = int(found.data[key.lower()]) if found else 0 if key == "Generation" else None
        for name in filter(conditions.__contains__, (f"if{key}Match", f"if{key}NotMatch")):
            if not re.fullmatch(r"[0-9]{1,19}", conditions[name]):
                raise invalid(f"Invalid long value: '{conditions[name]}'.")
            equal, negated = int(conditions[name]) == actual, "Not" in name
            if negated and equal and found:
                raise StorageError(304, "notModified", "Not Modified")
            if (negated and not found) or not (negated or equal):
                message = "At least one of the pre-conditions you specified did not hold."
                raise StorageError(412, "conditionNotMet", message)


def _edited(data: Json, body: Json) -> Json:
    """Custom metadata is merged key by key. A null removes one key, or all."""
    changes = body.get("metadata", {})
    if not isinstance(changes, dict | None):
        raise invalid("Invalid value for metadata.")
    metadata = {} if changes is None else merged(data.get("metadata", {}), changes)
    if not all(isinstance(value, str) for value in metadata.values()):
        raise invalid("Invalid value for metadata: each must be a string.")
    if sum(len(f"{key}{value}".encode()) for key, value in metadata.items()) > _MOST_METADATA_BYTES:
        raise invalid("The metadata is too large.")
    return merged(data, {key: body[key] for key in _WRITABLE if key in body} | {"metadata": metadata or None})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@functools.cache
def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


def _crc32c(content: bytes) -> int:
    value = 0xFFFFFFFF
    for byte in content:
        value = value >> 8 ^ _crc_of_byte(value & 0xFF ^ byte)
    return value ^ 0xFFFFFFFF
