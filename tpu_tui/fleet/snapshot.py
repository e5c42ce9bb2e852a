"""What is known about a project's TPUs at one moment, and what is not."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Api, Kind, Tpu, api_of

ALL_ZONES = "-"


def unreachable(zone: str) -> CloudError:
    return CloudError(Failure.OUTAGE, f"Google could not reach {zone}.", "Try again in a few minutes.")


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Tpu, ...] = ()  # every TPU that is no request, from either API
    queued: tuple[Tpu, ...] = ()
    failures: Mapping[tuple[Kind, str], CloudError] = field(default_factory=dict)  # by kind and zone
    time: float | None = None  # of the newest read of nodes that succeeded
    live: bool = False  # False before the first poll: the rows, if any, come from the cache

    @cached_property
    def tpus(self) -> tuple[Tpu, ...]:
        """The rows. A queued resource has one of its own only while it has no node."""
        owners = {(node.zone, node.queued_resource) for node in self.nodes if node.queued_resource}
        return self.nodes + tuple(queued for queued in self.queued if queued.ref not in owners)

    @property
    def errors(self) -> dict[str, CloudError]:
        """Why each zone, or `ALL_ZONES`, is unknown."""
        last_wins = sorted(self.failures, key=lambda key: key[0] == "node")
        return {zone: self.failures[kind, zone] for kind, zone in last_wins}

    def within(self, *apis: Api) -> "Snapshot":
        """With only the failures of these APIs."""
        return replace(self, failures={key: e for key, e in self.failures.items() if api_of(key[0]) in apis})

    def is_stale(self, tpu: Tpu) -> bool:
        return (
            not self.live or (tpu.kind, tpu.zone) in self.failures or (tpu.kind, ALL_ZONES) in self.failures
        )

    def problem(self) -> CloudError | None:
        """One error that sums up everything unknown."""
        errors = self.errors
        if ALL_ZONES in errors or not errors:
            return errors.get(ALL_ZONES)
        zones = sorted(errors)
        named = ", ".join(zones[:4]) + (f" and {len(zones) - 4} more" if len(zones) > 4 else "")
        first = max((errors[zone] for zone in zones), key=lambda error: error.transient)
        return CloudError(first.kind, f"Unknown zones: {named}. {first.message}", first.hint)
