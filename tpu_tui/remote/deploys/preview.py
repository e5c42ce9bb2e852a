"""What a deploy would send, and the gcloud commands that come closest to it."""

import posixpath
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.recipes import MASK, Recipe, masked
from tpu_tui.remote.deploys.tree import Tree, every_note, select
from tpu_tui.remote.ssh.routes import configuration_flags
from tpu_tui.remote.status import parse_workers
from tpu_tui.remote.worker.files import SETUP_SCRIPT
from tpu_tui.settings import Settings
from tpu_tui.text import one_line, plural, shell_comment, shell_line


@dataclass(frozen=True)
class Preview:
    files: int
    size: int
    script: str

    @property
    def summary(self) -> str:
        return f"{plural(self.files, 'file')}, {size_words(self.size)}"


def size_words(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def preview(settings: Settings, tpus: Iterable[Tpu], recipe: Recipe) -> Preview:
    """Reads the source folder and nothing else. Raises BadInput for a deploy that would be refused."""
    tree = select(recipe, settings)
    recipe = _to_show(recipe)
    script = "set -e\n" + "\n".join("\n".join(_script(settings, tpu, recipe, tree)) + "\n" for tpu in tpus)
    return Preview(len(tree.sizes) + len(tree.extras), tree.size, script)


def recipe_lines(settings: Settings, recipe: Recipe) -> list[str]:
    """For a plan. It checks all that can be checked without a TPU, and raises BadInput."""
    tree = select(recipe, settings)
    recipe = _to_show(recipe)
    amount = Preview(len(tree.sizes) + len(tree.extras), tree.size, "").summary
    variables = [f"{name}={value}" for name, value in recipe.plain_env.items()]
    variables += [f"{name}={MASK}" for name in _secret_names(recipe, tree)]
    parts = {
        "Source": f"{recipe.source} ({amount}), to ~/{recipe.folder}" if recipe.source else "",
        "Files": amount if tree.extras and not recipe.source else "",
        "Prelude": recipe.prelude,
        "Setup": str(recipe.setup_script or recipe.setup),
        "Run": recipe.run,
        "Variables": " ".join(variables),
    }
    return [one_line(f"{label}: {text}") for label, text in parts.items() if text]


def _secret_names(recipe: Recipe, tree: Tree) -> list[str]:
    return [*recipe.secret_env, *tree.variables]


def _to_show(recipe: Recipe) -> Recipe:
    hide = partial(masked, secrets=recipe.secret_env.values())
    return replace(recipe, prelude=hide(recipe.prelude), setup=hide(recipe.setup), run=hide(recipe.run))


def gcloud_ssh(settings: Settings, tpu: Tpu, command: str, workers: str = "all") -> str:
    """The gcloud line that runs a shell command on workers. Compute Engine needs a line for each."""
    if vms := _vm_names(tpu):
        chosen = [vms[number] for number in parse_workers(workers, len(vms))]
        return "\n".join(_ssh_line(settings, tpu, command, vm=vm) for vm in chosen)
    return _ssh_line(settings, tpu, command, workers=workers)


def _vm_names(tpu: Tpu) -> list[str]:
    """None unless each worker is a resource of its own."""
    return [worker.name for worker in tpu.workers if worker.name]


def _ssh_line(settings: Settings, tpu: Tpu, command: str, *, vm: str = "", workers: str = "") -> str:
    host = vm or tpu.name
    login = f"{settings.ssh_user}@{host}" if settings.ssh_user else host
    iap = settings.ssh_route == "iap"
    if vm:
        argv = ["gcloud", "compute", "ssh", login]
    else:
        argv = ["gcloud", *(["alpha"] if iap else []), "compute", "tpus", "tpu-vm", "ssh", login]
    argv += [f"--project={tpu.project}", f"--zone={tpu.zone}", *configuration_flags(settings)]
    if workers:
        argv.append(f"--worker={workers}")
    if settings.ssh_key != Settings.ssh_key:
        argv.append(f"--ssh-key-file={settings.ssh_key}")
    if iap:
        argv.append("--tunnel-through-iap")
    elif settings.ssh_route == "internal":
        argv.append("--internal-ip")
    return shell_line([*argv, f"--command={command}"])


def _script(settings: Settings, tpu: Tpu, recipe: Recipe, tree: Tree) -> list[str]:
    def send(producer: str, command: str) -> str:
        if vms := _vm_names(tpu):
            return "\n".join(f"{producer} |\n  {_ssh_line(settings, tpu, command, vm=vm)}" for vm in vms)
        line = gcloud_ssh(settings, tpu, command, "WORKER").replace("--worker=WORKER", '--worker="$w"', 1)
        return f"for w in $(seq 0 {max(tpu.worker_count, 1) - 1}); do\n  {producer} |\n    {line}\ndone"

    def extras(after_setup: bool) -> list[str]:
        return [
            send(_reader(path, file.source), _receive(path))
            for path, file in tree.extras.items()
            if file.after_setup == after_setup
        ]

    def bash(command: str) -> str:
        return f"bash -c {shlex.quote(recipe.after_prelude(command))}"

    folder = shlex.quote(f"./{recipe.folder}")
    exports = "".join(f"export {name}={shlex.quote(value)} && " for name, value in recipe.plain_env.items())
    enter = f"cd {folder} && {exports}"
    lines = [
        shell_comment(
            f"Deploy {recipe.name} to {tpu.ref}.\n"
            "Unlike tpu-tui, these commands send every file, remove none,\n"
            "leave the previous run alone and set no TPU_* variables."
        ),
        *(shell_comment(f"Left out, as it looks like a credential: {path}") for path in tree.credentials),
        *map(shell_comment, every_note(tree)),
    ]
    if names := _secret_names(recipe, tree):
        lines.append(shell_comment(f"Secret, so not set by these commands: {', '.join(names)}"))
    if recipe.source:
        tar = shell_line(
            ["tar", "-czf", "-", "-C", str(recipe.source), "--exclude=__pycache__", *_roots(tree)]
        )
        lines.append(send(tar, f"mkdir -p {folder} && tar -xzpf - -C {folder}"))
    lines += extras(after_setup=False)
    if recipe.setup_command:
        lines.append(gcloud_ssh(settings, tpu, enter + bash(recipe.setup_command)))
    lines += extras(after_setup=True)
    if recipe.run:
        detached = f"(nohup {bash(recipe.run)} >~/run.log 2>&1 </dev/null &)"
        lines.append(gcloud_ssh(settings, tpu, enter + detached))
    return lines


def _reader(path: str, source: Path) -> str:
    if path == SETUP_SCRIPT and b"\r\n" in (text := source.read_bytes()) and b"\0" not in text:
        return f"tr -d '\\r' <{shell_line([str(source)])}"
    return shell_line(["cat", str(source)])


def _receive(path: str) -> str:
    target = shlex.quote(posixpath.join(".", path))
    command = f"mkdir -p {shlex.quote(posixpath.join('.', posixpath.dirname(path)))} && cat >{target}"
    return f"{command} && chmod +x {target}" if path == SETUP_SCRIPT else command


def _roots(tree: Tree) -> list[str]:
    """The fewest paths that cover the chosen files and no others."""
    incomplete = {""}
    for path in tree.left_out:
        if posixpath.basename(path) != "__pycache__":
            while path:
                incomplete.add(path)
                path = posixpath.dirname(path)
    roots = set()
    for path in tree.sizes:
        parts = path.split("/")
        ancestors = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
        roots.add(next((folder for folder in ancestors if folder not in incomplete), path))
    return [f"./{root}" for root in sorted(roots)]
