"""A change to the cloud, from which both our API call and its gcloud command are derived."""

from dataclasses import dataclass, field
from typing import Literal

from tpu_tui.cloud.edit import Edit
from tpu_tui.model import Json, Kind, Ref


@dataclass(frozen=True)
class Change:
    verb: Literal["create", "delete", "start", "stop", "update"]
    kind: Kind
    ref: Ref
    body: Json = field(default_factory=dict)
    force: bool = False
    token: str = field(default="", compare=False)  # the same for every resend of one request
    alpha: bool = False  # a create that only v2alpha1 takes
    edit: Edit = field(default_factory=Edit)  # of an update
    target_id: str = field(default="", compare=False)  # of the TPU that an update or a delete is for
