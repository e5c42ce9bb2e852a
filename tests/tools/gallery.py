"""Every screen at both sizes and in both themes, a sheet for each, to be looked at: make gallery."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from PIL import Image

from tests.support.helpers import run_cli, until
from tests.support.isolation import isolation
from tests.support.pilot import running_app, running_demo
from tests.support.scenes import configure, kill_runner, start_job
from tests.tools.pictures import capture, picture
from tpu_tui.ops.records.curves import read_latest

SIZES, THEMES = ((160, 45), (80, 24)), ("dark", "light")


def a_large_checkpoint(user, demo):
    with (demo.sim.worker_home("llama-pretrain", 0) / "ckpt").open("wb") as file:
        file.truncate(4_000_000_000)


def a_locked_key(user, demo):
    user.main.spawn(user.main.ask_passphrase("Passphrase for ~/.ssh/google_compute_engine"))


def an_interrupted_job(user, demo):
    demo.sim.fail("stockout", times=None)
    job = start_job("recreate", "moe-ablation", "--retry=600")
    until(lambda: job.refresh().tasks[0].until)
    kill_runner(job)


def an_outage(user, demo):
    demo.sim.fail("outage", times=None)


# The row to start on, then keys. A `?text` waits for that text, a `>text` is typed, and a function is called.
SCENES = {
    "fleet": ("diffusion-xl", "?running 4/4"),
    "failed": ("gemma-finetune", "?failed"),
    "idle": ("llama-pretrain", "?idle"),
    "unhealthy": ("moe-ablation",),
    "preempted": ("vit-sweep",),
    "queued": ("long-context",),
    "filter": ("lab-0", "slash", ">zone:us"),
    "filter-empty": ("lab-0", "slash", ">nothing", "?No TPU fits"),
    "zoomed": ("lab-0", "space", "space", "z"),
    "logs": ("diffusion-xl", "l", "?step"),
    "logs-search": ("diffusion-xl", "l", "?step", "t", "f", "slash", ">loss", "enter", "k"),
    "logs-failed": ("gemma-finetune", "l", "?exited", "e"),
    "logs-workers": ("diffusion-xl", "l", "w"),
    "logs-save": ("diffusion-xl", "l", "ctrl+s", "?File"),
    "chips": ("diffusion-xl", "2", "?HBM", "?%"),
    "runs": ("lab-0", "R", "G"),
    "runs-sweep": ("lab-0", "R", "G", "enter", "?lr-sweep-4"),
    "runs-member": ("lab-0", "R", "G", "slash", ">LR=1e-3", "enter", "g", "j", "?↻"),
    "runs-failed": ("lab-0", "R", "slash", ">failed", "enter", "G"),
    "runs-marked": ("lab-0", "R", "slash", ">wd=0.1 !1e-2", "enter", "ctrl+a", "?marked"),
    "runs-help": ("lab-0", "R", "question_mark", "?Rerun"),
    "runs-log": ("lab-0", "R", "slash", ">nan", "enter", "G", "l", "?not live"),
    "run-sheet": ("lab-0", "R", "slash", ">attempts>1", "enter", "G", "d", "?step-0"),
    "attempts": ("lab-0", "R", "slash", ">attempts>1", "enter", "G", "a", "?which"),
    "curves": ("lab-0", "R", "slash", ">sweep:lr", "enter", "g", "v", "?Curves"),
    "rerun": ("lab-0", "R", "slash", ">nan", "enter", "g", "r", "?2 runs on"),
    "cancel-run": ("lab-0", "R", "slash", ">sweep:lr running", "enter", "G", "x", "?Go back"),
    "quota": ("lab-0", "Q", "?LIMIT"),
    "stacks": ("diffusion-xl", "Y", "?main thread"),
    "sweep-tpu": ("lr-sweep-0", "?WD="),
    "jobs-unfolded": ("lab-0", "3", "f"),
    "launch-sweep": (
        "lab-0",
        "N",
        "?Launch",
        *["tab"] * 4,
        "enter",
        "tab",
        ">LR=1e-3,3e-4 SEED=0,1,2",
        "tab",
        "2",
        "ctrl+s",
        "?--version=",
        "ctrl+s",
        "?6 runs on",
    ),
    "jobs-folded": ("lab-0", "3"),
    "reservations": ("lab-0", "4", "?EXPIRES"),
    "extend": ("lab-0", "4", "e", "?Extend"),
    "release": ("lab-0", "4", "?Reservations (2)", "G", "x", "?is held by"),
    "history": ("lab-0", "h", "?MESSAGE"),
    "event": ("lab-0", "h", "enter", "?c copy"),
    "audit": ("diffusion-xl", "A", "?just now"),
    "raw": ("lab-1", "d", "?Topology", "r", "?acceleratorType"),
    "describe": ("moe-ablation", "d", "?Symptoms"),
    "help": ("lab-0", "question_mark", "?Reimage"),
    "palette": ("lab-0", "ctrl+p", ">re", "?Recreate"),
    "create": ("lab-0", "n", "?--version="),
    "create-types": ("lab-0", "n", "?--version=", "tab", "tab", "enter"),
    "create-wrong": ("lab-0", "n", "?--version=", ">Bad Name", "?✗"),
    "create-more": ("lab-0", "n", "?--version=", *["tab"] * 7, "enter"),
    "create-review": ("lab-0", "n", "?--version=", "ctrl+s", "?Cost"),
    "launch-more": ("gemma-finetune", "N", "?Launch", *["tab"] * 4, "enter"),
    "launch": ("gemma-finetune", "N", "?Launch"),
    "recreate": ("vit-sweep", "r", "?Save"),
    "runtime": ("vit-sweep", "i", "?Runtime for"),
    "reimage": ("vit-sweep", "i", "?Runtime for", "j", "enter", "?Save"),
    "delete": ("diffusion-xl", "ctrl+d", "?Save"),
    "override": ("lab-0", "ctrl+d", "?Save", "y", ">lab-0", "enter", "?Override"),
    "delete-many": ("gemma-finetune", *["space"] * 4, "ctrl+d", "?4 TPUs"),
    "start": ("notebook", "t", "?gcloud compute"),
    "sweep": ("lab-0", "S", "?reward-model  "),
    "update": ("llama-pretrain", "e", "?Labels"),
    "update-review": ("llama-pretrain", "e", "?Labels", ">team=ml", "ctrl+s", "?gcloud"),
    "preset": ("llama-pretrain", "ctrl+s", "?preset"),
    "lock": ("eval-harness", "L", "?Note"),
    "lock-wrong": ("eval-harness", "L", "?Note", ">soon", "enter", "?✗"),
    "deploy": ("diffusion-xl", "p", "?Deploy", "?Environment"),
    "deploy-script": ("diffusion-xl", "p", "?Starts", "s", "G"),
    "run": ("diffusion-xl", "exclamation_mark", "?Run on"),
    "push-held": ("lab-0", "U", "?Push to", ">train.py", "enter", "?Go ahead"),
    "shell": ("diffusion-xl", "s", "?Shell on"),
    "preset-which": ("diffusion-xl", "space", "space", "ctrl+s", "?Save which"),
    "passphrase": ("lab-0", a_locked_key, "?Passphrase"),
    "hosts": ("diffusion-xl", "H", "?HostName"),
    "kill": ("diffusion-xl", "K", "?Kill the run"),
    "free": ("diffusion-xl", "F", "?Cancel"),
    "push": ("diffusion-xl", "U", "?Push to"),
    "pull": ("diffusion-xl", "D", "?Pull from"),
    "not-done": ("diffusion-xl", "D", "?Pull from", ">missing", "enter", "?Not done"),
    "forward": ("diffusion-xl", "B", "?Forward a port"),
    "switch": ("lab-0", "ctrl+o", "?Switch project"),
    "switch-typed": ("lab-0", "ctrl+o", "?Switch project", "end", "enter", "?its ID"),
    "unavailable": ("yolo-serving", "r", "r", "?Cannot recreate"),
    "babysit-choice": ("diffusion-xl", "b", "?After each"),
    "babysit-form": ("diffusion-xl", "b", "?After each", "j", "j", "enter", "?Restarts"),
    "babysit": ("diffusion-xl", "b", "?After each", "enter", "?m more"),
    # These change the fleet, so they come last.
    "deleted": ("vit-sweep", "ctrl+d", "?Save", "y", "?vit-sweep: done"),
    "ran": ("llama-pretrain", "exclamation_mark", ">uname", "enter", "?exit codes"),
    "deploying": ("llama-pretrain", "p", "?Starts", "y", "?[3]"),
    "forwards": ("diffusion-xl", "B", "?Port", "enter", "?leads to", "B", "?New forward"),
    "forward-chosen": ("diffusion-xl", "B", "?New forward", "enter", "?Copy the URL"),
    "pulling": ("llama-pretrain", a_large_checkpoint, "D", "?Pull from", ">~/ckpt", "enter", "?pull 1%"),
    "quit": ("llama-pretrain", "q", "?Quit?"),
    "stop-copying": ("llama-pretrain", "D", "?Stop copying?"),
    "stopped-copying": ("llama-pretrain", "D", "?Stop copying?", "y", "?Stopped the pull"),
    "restore": ("lab-0", "u", "?Restore"),
    "watched": ("diffusion-xl", "b", "?After each", "enter", "?m more", "?   1 ", "y", "?◉"),
    "unwatch": ("diffusion-xl", "b", "?unwatched"),
    "copies": ("diffusion-xl", "l", "c", "?Logs copied home"),
    "copy": ("diffusion-xl", "l", "c", "?Logs copied home", "enter", "?not live", "?step"),
    "jobs": ("lab-0", "3", "?Babysit"),
    "job": ("lab-0", "3", "j", "enter", "?gcloud"),
    "cancel": ("lab-0", "3", "g", "x", "?Cancel this job"),
    "watch-again": ("diffusion-xl", "b", "?unwatched", "y", "p", "?Starts", "y", "?Watch it again?"),
    "interrupted": ("moe-ablation", an_interrupted_job, "?Interrupted:"),
    "resume": ("moe-ablation", "3", "g", "R", "?gcloud"),
    "outage": ("diffusion-xl", an_outage, "?Showing old data"),
}


async def play(user, demo, row, *steps):
    fleet = user.main.fleet
    await user.press("g", *"j" * [tpu.name for tpu in fleet.rows].index(row))
    for step in steps:
        if callable(step):
            step(user, demo)
        elif step.startswith("?"):
            await user.until(lambda text=step[1:]: text in user.screen, timeout=20)
        else:
            await user.press(*(step[1:] if step.startswith(">") else [step]))


def sweep_is_drawn(user):
    """Once its two real runs have caught up with the night's."""
    runs = user.main.state.runs
    going = [read_latest(runs.index.folder / row.id) for row in runs.rows if row.sweep and not row.over]
    return sum((latest.step or 0) >= 1500 for latest in going) == 2


async def shoot_all(size, theme, wanted, shots, holder):
    async with running_demo(size, told=True, toasts=True, theme=theme, refresh_interval="1") as (user, demo):
        await user.sees("running 4/4", "failed")
        await user.until(lambda: sweep_is_drawn(user))
        await asyncio.to_thread(run_cli, "reserve", holder)
        for name in [name for name in SCENES if name in wanted]:
            try:
                await play(user, demo, *SCENES[name])
            except AssertionError:  # the picture shows why
                print(f"{name} did not come up at {size}", file=sys.stderr)
            await user.pilot.pause(0.5)
            shots[name].append(capture(user.app))
            await user.press(*["escape"] * 6)
            user.main.state.past.summary_seen = False
            user.app.clear_notifications()
    if "first-run" in wanted:
        os.environ["TPU_TUI_THEME"] = theme
        async with running_app(size) as user:
            await user.sees("No Google Cloud project")
            shots["first-run"].append(capture(user.app))
        configure(lab="my-lab-123456", grant="research-grant-7")
        async with running_app(size) as user:
            await user.sees("Choose a project")
            await user.pilot.pause(0.5)
            shots["first-run-choice"].append(capture(user.app))


def sheet(captures):
    """A row for each theme: the large picture, and the small one beside it."""
    pictures = [picture(strips) for strips in captures]
    large, small = pictures[:2]
    page = Image.new("RGB", (large.width + small.width + 8, 2 * large.height + 8), "grey")
    for number, each in enumerate(pictures):
        page.paste(each, (number % 2 * (large.width + 8), number // 2 * (large.height + 8)))
    return page


def main(wanted):
    folder, shots = Path(tempfile.gettempdir(), "tpu-tui-gallery"), defaultdict(list)
    folder.mkdir(exist_ok=True)
    for theme in THEMES:
        for size in SIZES:
            with isolation(), subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
                os.environ["COLORTERM"] = "truecolor"
                asyncio.run(shoot_all(size, theme, wanted, shots, holder.pid))
    for name, captures in shots.items():
        sheet(captures).save(folder / f"{name}.png")
    print(f"{len(shots)} sheets are in {folder}")


if __name__ == "__main__":
    main(sys.argv[1:] or [*SCENES, "first-run"])
