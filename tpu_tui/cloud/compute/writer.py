"""Making and removing TPUs. Each part of a slice is looked for first, so a repeat doubles nothing."""

from contextlib import suppress

from tpu_tui.cloud.change import Change
from tpu_tui.cloud.compute import inserts, replies, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.inserts import Insert
from tpu_tui.cloud.compute.links import last, local, parts_of
from tpu_tui.cloud.compute.parts import is_ours, members_of
from tpu_tui.cloud.compute.reader import Reader
from tpu_tui.cloud.failures import failure
from tpu_tui.cloud.reading import Reading
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json, Ref

_TRIES = 4


class Writer:
    def __init__(self, client: Client, reader: Reader) -> None:
        self._client, self._reader = client, reader

    def create(self, change: Change) -> str:
        ref, body, project = change.ref, change.body, self._client.project
        if change.kind == "instance":
            return self._insert(inserts.instance(ref, body, project), change.token)
        try:
            self._ensure(inserts.policy(ref, body), change.token)
            self._ensure(inserts.template(ref, body), change.token)
            return self._insert(inserts.group(ref, body, project), change.token)
        except CloudError as refusal:
            if not refusal.transient:
                with suppress(CloudError):
                    self.tidy(ref)
            raise

    def delete(self, reading: Reading, token: str) -> str:
        reading.tpu.require_deletable()
        side_by_side(self._keep_data_disks, members_of(reading.raw))
        return self._client.send("DELETE", local(reading.raw["selfLink"]), token)

    def tidy(self, ref: Ref) -> None:
        """A part that some group uses stays: Google refuses to delete it."""
        present = [path for path in parts_of(ref) if is_ours(self._client.surely(path, replies.NAMED) or {})]
        if present and not (self._reader.group(ref) and self._reader.group(ref)):
            for path in present:
                self._remove(path)

    def _insert(self, insert: Insert, token: str) -> str:
        return self._client.send("POST", insert.path.rpartition("/")[0], token, body=insert.body)

    def _ensure(self, part: Insert, token: str) -> None:
        def as_wanted() -> bool:
            found = self._client.get(part.path, replies.NAMED) or {}
            return bool(found.get("description") == part.body["description"])

        for tries in self._client.waits.tries(_TRIES):
            try:
                found = self._client.get(part.path, replies.NAMED)
                if found and found.get("description") == part.body["description"]:
                    return
                # One of ours with other settings is left from a slice that was deleted in some other way.
                if found and not (is_ours(found) and self._remove(part.path)):
                    raise failure(Failure.EXISTS, f"{last(part.path)} is in use.", self._client.project)
                # Once a reply has come, the same token could only replay it.
                self._client.finish(self._insert(part, token if tries == 1 else ""), as_wanted)
                if as_wanted():
                    return
            except CloudError as error:
                if error.transient or tries == _TRIES:
                    raise
        raise failure(Failure.OUTAGE, f"{last(part.path)} was made, and is not there.", self._client.project)

    def _remove(self, path: str) -> bool:
        """False if it is in use."""

        def gone() -> bool:
            return self._client.get(path, replies.NAMED) is None

        for tries in self._client.waits.tries(_TRIES):
            try:
                self._client.finish(self._client.send("DELETE", path), gone)
                return True
            except CloudError as error:
                if error.kind is Failure.NOT_FOUND and gone():
                    return True
                if error.transient or (tries == _TRIES and error.kind is not Failure.WRONG_STATE):
                    raise
        return False

    def _keep_data_disks(self, vm: Json) -> None:
        path = local(vm["selfLink"])
        for device in vms.doomed_disks(vm):

            def kept(device: str = device) -> bool:
                return device not in vms.doomed_disks(self._client.get(path, replies.INSTANCE) or vm)

            params = {"autoDelete": "false", "deviceName": device}
            self._client.finish(self._client.send("POST", f"{path}/setDiskAutoDelete", params=params), kept)
