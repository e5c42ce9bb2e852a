"""Answers Cloud Storage's calls. Callers hold the cloud's lock, but for the methods that tests use."""

import json
import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from urllib.parse import quote, unquote

from tpu_tui.sim.compute import errors as compute_errors
from tpu_tui.sim.compute.errors import ComputeError as StorageError
from tpu_tui.sim.compute.reads import masked, parse_mask
from tpu_tui.sim.identity import OWNER
from tpu_tui.sim.records import ApiError, Json, Reply, Request
from tpu_tui.sim.storage.buckets import (
    ROLES,
    Bucket,
    Buckets,
    Object,
    denied,
    invalid,
    member_of,
    require_conditions,
)

_PERMISSIONS = {
    "get_bucket": "buckets.get",
    "delete_bucket": "buckets.delete",
    "get_layout": "objects.list",
    "get_access": "buckets.getIamPolicy",
    "set_access": "buckets.setIamPolicy",
    "list_objects": "objects.list",
    "get_object": "objects.get",
    "patch_object": "objects.update",
    "delete_object": "objects.delete",
    "upload": "objects.create",
}


@dataclass
class _Upload:
    """A resumable one. Its object does not exist until the last byte is there."""

    body: Json
    conditions: dict[str, str]
    content: bytearray = field(default_factory=bytearray)
    done: Object | None = None


class Storage(Buckets):
    def __init__(self, lock: threading.Condition) -> None:
        super().__init__()
        self.page_size = 1000
        self._lock = lock
        self._uploads: dict[str, _Upload] = {}

    def add_bucket(self, name: str, location: str = "us-central2", *pair: str) -> None:
        """Two regions after a multi-region make a dual-region."""
        with self._lock:
            self.create(
                {"name": name, "location": location, "customPlacementConfig": {"dataLocations": pair}}
            )

    def grant(self, bucket: str, account: str, role: str = "objectUser") -> None:
        """The project's owner needs none."""
        if f"roles/storage.{role}" not in ROLES:
            raise ValueError(f"unknown role {role!r}")
        with self._lock:
            self.by_name[bucket].grants[f"roles/storage.{role}", member_of(account)] = time.monotonic()

    def put(self, bucket: str, name: str, content: bytes = b"", **metadata: str) -> None:
        with self._lock:
            self.write(self.by_name[bucket], {"name": name, "metadata": metadata}, content, {})

    def contents(self, bucket: str) -> dict[str, bytes]:
        with self._lock:
            return {name: each.content for name, each in sorted(self.by_name[bucket].objects.items())}

    def answer(self, request: Request, payload: bytes, fault: str | None) -> Reply:
        try:
            if fault == "missing":
                raise StorageError(404, "notFound", "Not Found")
            mask, answer = parse_mask(request.query.get("fields", "")), self._answer(request, payload)
        except StorageError as error:
            if error.http_code == 304:
                return Reply(304, "")
            if request.query.get("alt") == "media":  # a download's refusal is not JSON
                return Reply(error.http_code, str(error), "text/html; charset=UTF-8")
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # a field of the wrong type
            raise invalid("Invalid argument.") from error
        return answer if isinstance(answer, Reply) else Reply(200, json.dumps(masked(answer, mask)))

    def _answer(self, request: Request, payload: bytes) -> Json | Reply:
        account, query, name = request.account or "", request.query, request.name or ""
        if request.verb in ("list_buckets", "create_bucket"):
            return self._of_project(request)
        bucket_name = unquote(request.path.partition("/v1/b/")[2].partition("/")[0])
        bucket = self.bucket(bucket_name, account, _PERMISSIONS[request.verb])
        match request.verb:
            case "get_bucket":
                return bucket.data
            case "get_layout":
                place = masked(bucket.data, parse_mask("location,locationType,customPlacementConfig"))
                return {"kind": "storage#storageLayout", "bucket": bucket.name, **place}
            case "get_access" | "set_access":
                return _policy(bucket, request.body or {} if request.verb == "set_access" else None)
            case "list_objects":
                return self._listing(bucket, request)
            case "get_object" if query.get("alt") == "media":
                return _download(bucket.object(name, query), request.headers.get("Range", ""))
            case "get_object":
                return _shown(bucket.object(name, query), request)
            case "patch_object":
                return _shown(self.patch(bucket, name, request.body or {}, query), request)
            case "upload":
                return self._upload(bucket, request, payload)
            case "delete_object":
                self.delete(bucket, name, query)
            case _ if bucket.objects:
                raise StorageError(409, "conflict", "The bucket you tried to delete is not empty.")
            case _:
                del self.by_name[bucket.name]
        return Reply(204, "")

    def _of_project(self, request: Request) -> Json:
        if "project" not in request.query:
            raise StorageError(400, "required", "Required parameter: project")
        if request.account != OWNER:
            raise denied(request.account or "", f"buckets.{request.verb.partition('_')[0]}")
        if request.verb == "create_bucket":
            return self.create(request.body or {}).data
        items = [self.by_name[name].data for name in sorted(self.by_name)]
        return {"kind": "storage#buckets"} | ({"items": items} if items else {})

    def _listing(self, bucket: Bucket, request: Request) -> Json:
        query = request.query
        if "matchGlob" in query:
            raise invalid("The simulator does not take matchGlob.")
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        rows: set[tuple[str, str]] = set()
        for name in bucket.objects:
            if not name.startswith(prefix) or name < query.get("startOffset", ""):
                continue
            if "endOffset" in query and name >= query["endOffset"]:
                continue
            head, parted, rest = name[len(prefix) :].partition(delimiter) if delimiter else (name, "", "")
            if parted:
                rows.add((prefix + head + parted, "prefixes"))
            if not parted or (not rest and query.get("includeTrailingDelimiter", "").lower() == "true"):
                rows.add((name, "items"))
        size = min(int(query.get("maxResults", 0)) or self.page_size, self.page_size)
        last = tuple(json.loads(bytes.fromhex(query.get("pageToken", "")) or "[]"))
        left = sorted(row for row in rows if row > last)
        page: Json = {"kind": "storage#objects"}
        for name, key in left[:size]:
            page.setdefault(key, []).append(_shown(bucket.objects[name], request) if key == "items" else name)
        return page | ({"nextPageToken": json.dumps(left[size - 1]).encode().hex()} if left[size:] else {})

    def _upload(self, bucket: Bucket, request: Request, payload: bytes) -> Json | Reply:
        query, body = request.query, {**(request.body or {}), "name": request.name or ""}
        match query.get("uploadType"):
            case _ if "upload_id" in query:
                return self._resume(bucket, request, payload)
            case "media":
                body = {"name": body["name"], "contentType": request.headers.get("Content-Type")}
            case "multipart" if parts := _parts_of(request.headers, payload):
                payload = parts[1]
            case "resumable":
                require_conditions(bucket.objects.get(body["name"]), query)  # and again at its end
                self._uploads[upload_id := secrets.token_hex(16)] = _Upload(body, query)
                url = f"{_origin(request)}{request.path}?uploadType=resumable&upload_id={upload_id}"
                return Reply(200, "", headers=(("Location", url),))
            case _:
                raise invalid("An upload needs an uploadType, and a body that fits it.")
        return _shown(self._store(bucket, request, body, payload, query), request)

    def _resume(self, bucket: Bucket, request: Request, payload: bytes) -> Json | Reply:
        upload = self._uploads.get(request.query["upload_id"])
        if upload is None:
            raise StorageError(404, "notFound", "No such upload.")
        whole = f"bytes 0-0/{len(payload)}"
        span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers.get("Content-Range", whole))
        if not span or (start := int(span[1] or len(upload.content))) > len(upload.content):
            raise invalid("Invalid Content-Range.")
        upload.content += payload[len(upload.content) - start :]
        if not upload.done and span[2] == str(len(upload.content)):
            upload.done = self._store(bucket, request, upload.body, bytes(upload.content), upload.conditions)
        if upload.done:
            return _shown(upload.done, request)
        return Reply(
            308, "", headers=(("Range", f"bytes=0-{len(upload.content) - 1}"),) * bool(upload.content)
        )

    def _store(
        self, bucket: Bucket, request: Request, body: Json, content: bytes, conditions: dict[str, str]
    ) -> Object:
        if body["name"] in bucket.objects and conditions.get("ifGenerationMatch") != "0":
            self.bucket(bucket.name, request.account or "", "objects.delete")  # to replace is to delete
        return self.write(bucket, body, content, conditions)


def described(headers: Message, query: dict[str, str], payload: bytes) -> bytes:
    """The part of an upload that is JSON about its object."""
    if query.get("uploadType") == "multipart" and (parts := _parts_of(headers, payload)):
        return parts[0]
    return payload if query.get("uploadType") == "resumable" and "upload_id" not in query else b""


def _parts_of(headers: Message, payload: bytes) -> tuple[bytes, bytes] | None:
    """The JSON and the content of a multipart upload."""
    boundary = (headers.get_boundary() or "").strip("'").encode()
    parts = payload.split(b"--" + boundary)[1:-1] if boundary else []
    if len(parts) != 2:
        return None
    newline = b"\r\n" if parts[0].startswith(b"\r") else b"\n"  # gcloud's lines end in the latter
    about, content = (part.partition(newline * 2)[2].removesuffix(newline) for part in parts)
    return about, content


def refusal(fault: str, request: Request, project: str) -> ApiError:
    """A failure on order, in Cloud Storage's words."""
    match fault:
        case "rate_limit":
            return StorageError(429, "rateLimitExceeded", "The rate of change requests is too high.")
        case "permission" | "read_permission":
            return denied(request.account or "", _PERMISSIONS.get(request.verb, "buckets.list"))
        case "unauthenticated":
            return StorageError(401, "authError", "Invalid Credentials")
        case "insufficient_scopes":
            return StorageError(403, "forbidden", "Provided scope(s) are not authorized")
    return compute_errors.ordered(fault, project, None)


def _policy(bucket: Bucket, new: Json | None) -> Json:
    def etag() -> str:
        return f"{bucket.policy_version:04d}"  # valid base64, as clients expect

    if new is not None:
        if new.get("etag", etag()) != etag():
            raise StorageError(412, "conditionNotMet", "The policy has changed since it was read.")
        asked = [(each["role"], member) for each in new.get("bindings", ()) for member in each["members"]]
        if unknown := [role for role, _ in asked if role not in ROLES]:
            raise invalid(f"Role {unknown[0]} is not supported for this resource.")
        bucket.grants = {grant: bucket.grants.get(grant, time.monotonic()) for grant in asked}
        bucket.policy_version += 1
    members = {role: [member for given, member in bucket.grants if given == role] for role in ROLES}
    bindings = [{"role": role, "members": listed} for role, listed in members.items() if listed]
    return {"kind": "storage#policy", "version": 1, "etag": etag(), "bindings": bindings}


def _download(found: Object, wanted: str) -> Reply:
    data, size = found.data, len(found.content)
    headers: tuple[tuple[str, str], ...] = (
        ("X-Goog-Generation", data["generation"]),
        ("X-Goog-Metageneration", data["metageneration"]),
        ("X-Goog-Hash", f"crc32c={data['crc32c']},md5={data['md5Hash']}"),
        ("X-Goog-Stored-Content-Length", str(size)),
    )
    kind = data.get("contentType", "application/octet-stream")
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", wanted)) or not size:
        return Reply(200, found.content, kind, headers=headers)
    start = max(0, size - int(span[3])) if span[3] else int(span[1])
    if start >= size:
        raise StorageError(416, "requestedRangeNotSatisfiable", "Request range not satisfiable")
    end = min(int(span[2] or size), size - 1)
    headers += (("Content-Range", f"bytes {start}-{end}/{size}"),)
    return Reply(206, found.content[start : end + 1], kind, headers=headers)


def _shown(found: Object, request: Request) -> Json:
    data, origin = found.data, _origin(request)
    path = f"/storage/v1/b/{data['bucket']}/o/{quote(data['name'], safe='')}"
    media = f"{origin}/download{path}?generation={data['generation']}&alt=media"
    return data | {"selfLink": origin + path, "mediaLink": media}


def _origin(request: Request) -> str:
    return f"http://{request.headers.get('Host')}"
