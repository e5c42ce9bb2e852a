"""Keeps every released Python name importable from the path that it was released at."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# From the released place to the present one, under `tpu_tui`: a whole `module`, or one `module:name`.
MOVED = {
    "cli.worker_access:chips": "cli.worker_chips:chips",
    "cli.worker_access:free": "cli.worker_chips:free",
    "cloud.changes": "cloud.tpu_api.changes",
    "cloud.client": "cloud.tpu_api.client",
    "cloud.convert": "cloud.tpu_api.convert",
    "cloud.specs": "cloud.tpu_api.specs",
    "cloud.ssh_access": "cloud.tpu_api.ssh_access",
    "ops.babysit": "ops.babysitting.watcher",
    "ops.cluster": "ops.scripting.members",
    "ops.cluster:Member": "ops.scripting.members:LauncherWorker",
    "ops.codec": "codec",
    "ops.create": "ops.planning.new_tpu",
    "ops.creating": "ops.execution.create",
    "ops.creating:wait_for_capacity": "ops.execution.attempt:wait_for_capacity",
    "ops.deleting": "ops.execution.delete",
    "ops.deploying": "ops.workers.deployer",
    "ops.jobs": "ops.records.jobs",
    "ops.journal": "ops.records.journal",
    "ops.kubernetes_work": "ops.scripting.container",
    "ops.kubernetes_work:ContainerWork": "ops.scripting.container:WatchedContainer",
    "ops.notify": "ops.execution.notify",
    "ops.plan": "ops.records.plan",
    "ops.plan:Check": "ops.records.steps:Check",
    "ops.plan:Create": "ops.records.steps:Create",
    "ops.plan:Delete": "ops.records.steps:Delete",
    "ops.plan:Power": "ops.records.steps:Power",
    "ops.plan:Redeploy": "ops.records.steps:Redeploy",
    "ops.plan:RunCommand": "ops.records.steps:RunCommand",
    "ops.plan:Save": "ops.records.steps:Save",
    "ops.plan:Step": "ops.records.steps:Step",
    "ops.plan:Target": "ops.records.steps:Target",
    "ops.plan:WaitReady": "ops.records.steps:WaitReady",
    "ops.plan:Watch": "ops.records.steps:Watch",
    "ops.planner": "ops.planning.planner",
    "ops.pods": "ops.workers.connections",
    "ops.pods:Pods": "ops.workers.connections:Connections",
    "ops.pool": "ops.scripting.with_tpu",
    "ops.runner": "ops.execution.runner",
    "ops.saved": "ops.records.saved_specs",
    "ops.sidecar": "ops.scripting.waiting",
    "ops.sidecar:ProcessWork": "ops.scripting.waiting:WatchedProcess",
    "ops.verdict": "ops.babysitting.verdict",
    "ops.verdict:Sight": "ops.babysitting.verdict:Observation",
    "ops.wishes": "ops.planning.create_options",
    "ops.wishes:BadWish": "ops.planning.create_options:BadCreateOption",
    "ops.wishes:Wishes": "ops.planning.create_options:CreateOptions",
    "ops.wishes:wishes_of": "ops.planning.create_options:create_options_of",
    "ops.work": "ops.execution.context",
    "ops.work:require_same": "ops.records.steps:require_same",
    "ops.workbench": "ops.workers.workbench",
    "remote.agent": "remote.ssh.agent",
    "remote.chips": "remote.telemetry.readings",
    "remote.deploy": "remote.deploys.phases",
    "remote.handshake": "remote.ssh.handshake",
    "remote.hostkeys": "remote.ssh.hostkeys",
    "remote.hosts": "remote.telemetry.hosts",
    "remote.keys": "remote.ssh.keys",
    "remote.lines": "remote.logs.lines",
    "remote.logbuffer": "remote.logs.buffer",
    "remote.login": "remote.ssh.login",
    "remote.login:Login": "remote.ssh.login:WorkerLogin",
    "remote.logview": "remote.logs.view",
    "remote.metrics": "remote.telemetry.metrics",
    "remote.openssh": "remote.ssh.openssh",
    "remote.pod": "remote.ssh.pod",
    "remote.preview": "remote.deploys.preview",
    "remote.progress": "remote.deploys.progress",
    "remote.progress:Phase": "remote.deploys.progress:DeployPhase",
    "remote.recipes": "remote.deploys.recipes",
    "remote.routes": "remote.ssh.routes",
    "remote.snapshots": "remote.deploys.store",
    "remote.snapshots:Attempt": "remote.deploys.store:FailedDeploy",
    "remote.snapshots:Snapshot": "remote.deploys.store:StoredDeploy",
    "remote.tree": "remote.deploys.tree",
    "ui.board": "ui.state.fleet",
    "ui.board:Board": "ui.state.fleet:FleetState",
    "ui.board:Errand": "ui.state.fleet:JobTask",
    "ui.changes": "ui.flows.tpus",
    "ui.changes:Changes": "ui.flows.tpus:TpuFlows",
    "ui.columns": "ui.widgets.columns",
    "ui.feeds": "ui.state.workers",
    "ui.feeds:Feeds": "ui.state.workers:WorkerFeeds",
    "ui.locks": "ui.flows.locks",
    "ui.locks:Locks": "ui.flows.locks:LockFlows",
    "ui.news": "ui.state.toasts",
    "ui.news:News": "ui.state.toasts:Toasts",
    "ui.pods": "ui.flows.workers",
    "ui.pods:Pods": "ui.flows.workers:WorkerFlows",
    "ui.screens.main": "ui.main",
    "ui.screens.sheets:JobSheet": "ui.screens.job:JobSheet",
    "ui.theme:worker_tone": "ui.spans:worker_tone",
    "ui.widgets.dock": "ui.panes.dock",
}
_LOST_NAMES = {place.partition(":")[0] for place in MOVED if ":" in place}


class Finder:
    """For `sys.meta_path`."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = fullname.partition(".")
        if package != "tpu_tui":
            return None
        if module in MOVED:
            return ModuleSpec(fullname, _Alias(fullname, ""))
        if module in _LOST_NAMES and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _WithOldNames(fullname, spec.origin)
            return spec
        return None


class _Alias(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """The old path gives the very same module, so that patching either one patches both."""
        present = importlib.import_module(f"tpu_tui.{MOVED[self.name.partition('.')[2]]}")
        _answer_to_old_names(present, self.name)
        sys.modules[self.name] = present


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _answer_to_old_names(module, self.name)


def _answer_to_old_names(module: ModuleType, released_as: str) -> None:
    def old_name(name: str) -> Any:
        if place := MOVED.get(f"{released_as.partition('.')[2]}:{name}"):
            home, _, present_name = place.partition(":")
            return getattr(importlib.import_module(f"tpu_tui.{home}"), present_name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = old_name
