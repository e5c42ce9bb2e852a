"""What a deploy would send, and the gcloud commands that come closest to it."""

import posixpath
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.recipes import SETUP_SCRIPT, Recipe
from tpu_tui.remote.deploys.tree import Tree, select
from tpu_tui.remote.deploys.tree_notes import every_note
from tpu_tui.remote.ssh.routes import configuration_flags
from tpu_tui.settings import Settings
from tpu_tui.text import plural, shell_comment, shell_line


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
    script = "set -e\n" + "\n".join("\n".join(_script(settings, tpu, recipe, tree)) + "\n" for tpu in tpus)
    return Preview(len(tree.sizes) + len(tree.extras), tree.size, script)


def gcloud_ssh(settings: Settings, tpu: Tpu, command: str, workers: str = "all") -> str:
    """The gcloud line that runs a shell command on workers."""
    login = f"{settings.ssh_user}@{tpu.name}" if settings.ssh_user else tpu.name
    iap = settings.ssh_route == "iap"
    argv = ["gcloud", *(["alpha"] if iap else []), "compute", "tpus", "tpu-vm", "ssh", login]
    argv += [f"--project={tpu.project}", f"--zone={tpu.zone}", *configuration_flags(settings)]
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
        line = gcloud_ssh(settings, tpu, command, "WORKER").replace("--worker=WORKER", '--worker="$w"', 1)
        return f"for w in $(seq 0 {max(tpu.worker_count, 1) - 1}); do\n  {producer} |\n    {line}\ndone"

    def extras(after_setup: bool) -> list[str]:
        return [
            send(shell_line(["cat", str(file.source)]), _receive(path))
            for path, file in tree.extras.items()
            if file.after_setup == after_setup
        ]

    folder = shlex.quote(f"./{recipe.folder}")
    exports = "".join(f"export {name}={shlex.quote(value)} && " for name, value in recipe.env.items())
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
    if recipe.source:
        tar = shell_line(
            ["tar", "-czf", "-", "-C", str(recipe.source), "--exclude=__pycache__", *_roots(tree)]
        )
        lines.append(send(tar, f"mkdir -p {folder} && tar -xzpf - -C {folder}"))
    lines += extras(after_setup=False)
    if recipe.setup_command:
        lines.append(gcloud_ssh(settings, tpu, f"{enter}bash -c {shlex.quote(recipe.setup_command)}"))
    lines += extras(after_setup=True)
    if recipe.run:
        detached = f"(nohup bash -c {shlex.quote(recipe.run)} >~/run.log 2>&1 </dev/null &)"
        lines.append(gcloud_ssh(settings, tpu, enter + detached))
    return lines


def _receive(path: str) -> str:
    target = shlex.quote(posixpath.join(".", path))
    command = f"mkdir -p {shlex.quote(posixpath.join('.', posixpath.dirname(path)))} && cat >{target}"
    return f"{command} && chmod +x {target}" if path == SETUP_SCRIPT else command


def _roots(tree: Tree) -> list[str]:
    """The fewest paths that cover the chosen files and no others."""
    partial = {""}
    for path in tree.left_out:
        if posixpath.basename(path) != "__pycache__":
            while path:
                partial.add(path)
                path = posixpath.dirname(path)
    roots = set()
    for path in tree.sizes:
        parts = path.split("/")
        ancestors = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
        roots.add(next((folder for folder in ancestors if folder not in partial), path))
    return [f"./{root}" for root in sorted(roots)]
