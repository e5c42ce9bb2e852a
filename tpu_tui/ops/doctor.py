"""Checking a whole set-up. It changes nothing."""

import asyncio
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from tpu_tui.cloud.account import gcloud_version
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.ops import team
from tpu_tui.ops.planning.create_options import preset
from tpu_tui.ops.records.history import run_notifier
from tpu_tui.ops.session import Session
from tpu_tui.storage import config_file, state_dir
from tpu_tui.text import plural, shell_word

# By gcloud's release notes: the version in which each flag that we show became generally available.
_GCLOUD_SINCE = {
    "--boot-disk": 539,
    "--provisioning-model=FLEX_START": 539,
    "--request-valid-for-duration": 539,
    "--target-size-policy-mode": 562,
}


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str = ""


def examine(open_session: Callable[[], Session], *, notify: bool = False) -> Iterator[Finding]:
    try:
        session = open_session()
    except TpuTuiError as error:
        yield Finding("settings", "failed", error.message, error.hint)
        return
    failed: set[str] = set()
    for name, check, needs in (
        ("settings", _settings, set()),
        ("project", _project, set()),
        ("credentials", _credentials, set()),
        ("API access", _api, {"project", "credentials"}),
        ("SSH key", _ssh_key, set()),
        ("lock folder", _lock_folder, set[str]()),
        *([("team bucket", team.check, {"project", "credentials"})] if session.settings.team_bucket else []),
    ):
        try:
            if missing := " and ".join(sorted(needs & failed)):
                yield Finding(name, "skipped", f"Needs {missing} first.")
            else:
                yield Finding(name, "ok", check(session))
                if check is _api:
                    yield from _without_compute(session)
                    yield _audit_log(session)
                if check is _credentials:
                    yield from _old_gcloud(session)
        except TpuTuiError as error:
            failed.add(name)
            yield Finding(name, "failed", error.message, error.hint)
        except OSError as error:
            failed.add(name)
            yield Finding(
                name, "failed", f"{error.filename or 'A file'}: {error.strerror}.", "Check its permissions."
            )
    if notify:
        yield _notification(session)


def _settings(session: Session) -> str:
    for name in session.settings.presets:
        preset(session.settings, name)
    _require_writable(state_dir(), "set XDG_STATE_HOME to another folder")
    return str(config_file()) if config_file().exists() else "No file, so the defaults apply."


def _project(session: Session) -> str:
    return f"{session.settings.require_project()}, from {session.settings.origins['project']}"


def _credentials(session: Session) -> str:
    from tpu_tui.cloud.http import Http

    http = Http(session.settings)
    account, login = http.log_in(), http.login
    gclouds = session.settings.account
    if not login.account_is_assumed:
        found = f"{account}, from {login.source}."
    elif account:
        found = f"A token from {login.source}. It names no account, so OS Login uses gcloud's, {account}."
    else:
        found = f"A token from {login.source}. It names no account."
    if gclouds and gclouds != account:
        found += f" gcloud's core/account is {gclouds}."
    if login.quota_project_id:
        found += f" The quota project is {login.quota_project_id}."
    return found


def _api(session: Session) -> str:
    snapshot = session.fleet().within("tpu")
    if problem := snapshot.problem():
        raise problem
    return f"Listed {plural(len(snapshot.tpus), 'TPU')}."


def _without_compute(session: Session) -> Iterator[Finding]:
    """Many users do without Compute Engine, so its absence is a remark and not a failure."""
    try:
        session.compute.survey()
    except CloudError as error:
        yield Finding("Compute Engine", "skipped", f"Its TPUs are not shown. {error.message}", error.hint)


def _audit_log(session: Session) -> Finding:
    try:
        session.audit.check()
    except CloudError as error:
        follows = (
            "A spot TPU that someone deletes will count as preempted, and a babysitter will bring it back."
        )
        return Finding("audit log", "skipped", f"It cannot be read. {follows} {error.message}", error.hint)
    return Finding("audit log", "ok", "It can be read, so a person's delete is not taken for a preemption.")


def _old_gcloud(session: Session) -> Iterator[Finding]:
    """Only a remark: tpu-tui makes its changes without gcloud."""
    from tpu_tui.cloud.transport import Network

    found = gcloud_version(Network(session.settings).gcloud_variables())
    if lacking := [flag for flag, since in _GCLOUD_SINCE.items() if found and found < since]:
        detail = f"Version {found} cannot run the commands that tpu-tui shows with {', '.join(lacking)}."
        fix = f"To paste those, update it to {max(_GCLOUD_SINCE.values())} or later: gcloud components update"
        yield Finding("gcloud", "skipped", detail, fix)


def _notification(session: Session) -> Finding:
    settings = session.settings
    if not settings.notify_command:
        fix = "Run: tpu-tui config set notify_command COMMAND"
        return Finding("notification", "failed", "No notify_command is set.", fix)
    if failure := run_notifier(settings, "test", Ref("test", "test"), "A test from tpu-tui doctor."):
        fix = 'See what it prints: sh -c "$(tpu-tui config get notify_command)"'
        return Finding("notification", "failed", failure, fix)
    return Finding("notification", "ok", "notify_command ran with TPU_EVENT=test, and succeeded.")


def _ssh_key(session: Session) -> str:
    from tpu_tui.remote.ssh.keys import Keyring

    async def load(keyring: Keyring) -> None:
        try:
            await keyring.pairs(quietly=True)
        finally:
            await keyring.close()

    keyring = Keyring(session.settings, None)
    path = keyring.path
    if not path.exists():
        _require_writable(path.parent, "run: tpu-tui config set ssh_key PATH")
        return f"{path} will be made when first needed."
    if path.stat().st_mode & 0o077:
        raise TpuTuiError(
            f"Others can read {path}, so ssh refuses it.", f"Run: chmod 600 {shell_word(str(path))}"
        )
    asyncio.run(load(keyring))
    return str(path)


def _lock_folder(session: Session) -> str:
    folder = session.reservations.folder
    _require_writable(folder, "run: tpu-tui config set lock_dir PATH")
    shared = folder.is_dir() and folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return f"{folder}, {'shared with other users' if shared else 'yours alone'}"


def _require_writable(folder: Path, alternative: str) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        hint = f"Fix its permissions, or {alternative}"
        raise TpuTuiError(f"{nearest} is not a folder that you can write to.", hint)
