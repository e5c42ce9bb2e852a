"""The text of dialogs, with no terminal."""

import random
import re
import subprocess

from tpu_tui.model import Ref
from tpu_tui.ops.records.plan import Delete, Target, Task
from tpu_tui.text import shell_comment, shell_line
from tpu_tui.ui.screens.plan_view import RowFacts, bulk_lines, flag_to_a_line, target_table
from tpu_tui.ui.spans import Span

PIECES = [
    " --x",
    "'",
    '"',
    "\\",
    "\n",
    "#",
    "\n# gcloud compute a --b",
    " gcloud ",
    ";",
    "&&",
    "$(id)",
    "\x1b",
    "a",
]


def said_to_gcloud(script):
    stub = "gcloud() { printf '<%s>' \"$@\"; echo; }\n"
    return subprocess.run(["sh"], input=stub + script, capture_output=True, text=True, check=True).stdout


def test_laying_out_a_script_never_changes_what_a_shell_does():
    rng = random.Random(1)

    def call():
        values = ("".join(rng.choices(PIECES, k=rng.randrange(5))) for _ in range(3))
        return shell_line(["gcloud", "compute", "tpus", *(f"--flag={value}" for value in values)])

    script = "\n".join(
        f"{shell_comment(call())}\n{{ {call()} ||\n{call()}; }} &&\n{call()}" for _ in range(200)
    )
    laid_out = flag_to_a_line(script)
    assert said_to_gcloud(laid_out) == said_to_gcloud(script) != ""
    assert len(re.findall(r" \\\n    '?--flag=", laid_out)) == 200 * 3 * 3


def test_only_gclouds_flags_get_lines_of_their_own():
    assert flag_to_a_line("tar --a |\n  gcloud compute x --b='1 --c' --d; ls --e\n# not --this") == (
        "tar --a |\n  gcloud compute x \\\n      --b='1 --c' \\\n      --d; ls --e\n# not --this"
    )


def deleting(name, zone="us-east1-d", **more):
    ref = Ref(zone, name)
    return Task(ref, "v4-8 · spot", (Delete(Target("node", ref, "1")),), (ref,), **more)


def test_a_bulk_plan_says_once_what_is_shared_and_names_whose_the_rest_is():
    notes = ("It gets a fresh disk.",)
    tasks = [deleting("a", notes=notes), deleting("b", notes=notes, losses=("Its disk.",))]
    lines = ["".join(span.text for span in line.spans) for line in bulk_lines(tasks, [RowFacts()] * 2)]
    assert lines == ["For each", "Delete NAME", "b: Its disk.", "It gets a fresh disk."]


def test_a_narrow_table_keeps_the_run_the_lock_and_the_zones_of_namesakes():
    tasks = [deleting("a-rather-long-name"), deleting("a-rather-long-name", "us-west4-a")]
    busy = RowFacts(Span("READY"), Span("running 3/4, failed 1"), Span("◆ ana: " + "long " * 30))
    lines = "".join(span.text for span in target_table(tasks, [busy, RowFacts()], 73)).splitlines()
    assert max(map(len, lines)) <= 73
    assert all(part in lines[1] for part in ("a-rather-long-name", "us-east1-d", "failed 1", "◆ ana"))
