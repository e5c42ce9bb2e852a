import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import TPU_TUI, need, run_cli
from tests.support.scenes import EVERY_SETTING, ZONE, settings_of
from tpu_tui.errors import BadInput
from tpu_tui.gcloud_config import config_dir
from tpu_tui.settings import KEYS, load_settings, parse_value, store_setting
from tpu_tui.storage import config_file
from tpu_tui.text import exact_duration, parse_duration

SAMPLE = Path(__file__).parent / "samples/config-1.toml"


def write(data):
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_bytes(data if isinstance(data, bytes) else data.encode())


def configure(**settings):
    for key, value in settings.items():
        run_cli("config", "set", key, value)


@pytest.mark.slow
def test_after_four_settings_creating_is_one_word(sim, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    configure(project=sim.project, zone="usc2b", family="v4", names="red,green")
    for _ in range(2):
        run_cli("create", "--size", "8", "--yes")
    assert [(sim.node(name, ZONE)["acceleratorType"]) for name in ("red", "green")] == ["v4-8", "v4-8"]
    for elsewhere in ([], ["--zone=euw4a"]):
        assert "Every name" in run_cli("create", "--size", "8", "--yes", *elsewhere, code=1).stderr


@pytest.mark.slow
def test_with_no_names_it_takes_the_pools_next_index(sim):
    configure(zone=ZONE, family="v4", pool="box", scheduling="preemptible", on_demand_8_core="true")
    for name in ("box-0", "box-2"):
        sim.add_node(name)
    assert "On demand, not preemptible" in run_cli("create", "--size=8", "--yes").stderr
    run_cli("create", "--size=32", "--yes")
    assert [settings_of(sim.node(f"box-{n}")).get("schedulingConfig") for n in (1, 3)] == [
        None,
        {"preemptible": True},
    ]


@pytest.mark.slow
def test_a_preset_saved_from_a_tpu_makes_another_like_it_and_flags_override_it(sim):
    model = sim.add_node("model", **EVERY_SETTING | {"networkConfig": {"network": "net1"}})
    run_cli("preset", "save", "mine", "model")
    run_cli("create", "copy", "--preset=mine", "--yes")
    assert settings_of(sim.node("copy") | {"name": ""}) == settings_of(model | {"name": ""})
    script = run_cli(
        "create", "big", "--preset=mine", "--size=32", "--on-demand", "--labels=a=b", "--dry-run"
    ).stdout
    assert ("v4-32" in script, "--spot" in script) == (True, False)
    assert set(script.split("--labels=")[1].split()[0].split(",")) == {"team=ml", "empty=", "a=b"}
    assert "mean mine" in run_cli("create", "x", "--preset=mien", code=2).stderr
    run_cli("preset", "remove", "mine")
    assert json.loads(run_cli("preset", "list", "--format=json").stdout) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["Bad Name"], "cannot be a TPU's name"),
        (["n", "--spot", "--reserved"], "cannot be combined"),
        (["n", "--labels=Team=ml"], "cannot be a label"),
        (["n", "--metadata=a=1,2"], "another separator"),
        (["n", "--range=10.0.0.0/20"], "/29"),
        (["n", "--data-disk=mode=read-only"], "source="),
        (["n", "--metadata-from-file=k=missing"], "Cannot read missing"),
        (["n", "--metadata-from-file=k=~nobody-at-all/x"], "Cannot read"),
        (["n", "--retry-randomness=nan"], "above 0"),
        (["n", "--node-count=2"], "Add --queued"),
        (["n", "--queued", "--preemptible"], "Use --spot"),
        (["n", "--topology=2x2x2"], "multiply to 4"),
        (["n", "--accelerator-type=v6e-8"], "does not offer v6e-8"),
        (["n", "--retry=soon"], "not a duration"),
    ],
)
def test_a_bad_create_is_refused_with_its_cause(sim, args, words):
    sized = [] if "--accelerator-type" in args[-1] else ["--accelerator-type=v4-8"]
    assert words in run_cli("create", "--zone", ZONE, *sized, "--yes", *args, code=2).stderr
    assert not sim.events


@pytest.mark.slow
def test_each_layer_overrides_the_one_below_and_list_says_which(monkeypatch):
    def project(*flags):
        rows = json.loads(run_cli("config", "list", "--format=json", *flags).stdout)
        return next((row["value"], row["origin"]) for row in rows if row["key"] == "project")

    monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", "a")
    assert project() == ("a", "CLOUDSDK_CORE_PROJECT")
    configure(project="b")
    assert project() == ("b", str(config_file()))
    monkeypatch.setenv("TPU_TUI_PROJECT", "c")
    assert project() == ("c", "TPU_TUI_PROJECT")
    assert project("--project=d") == ("d", "flag")


@pytest.mark.slow
def test_writes_keep_comments_and_the_sample_stays_whole():
    write(SAMPLE.read_bytes())
    configure(theme="light", pool="box")
    run_cli("config", "unset", "refresh-interval")
    settings = load_settings()
    assert (settings.theme, settings.pool, settings.refresh_interval) == ("light", "box", 5)
    assert (settings.names, settings.presets["big"]["labels"]) == (("red", "green"), {"team": "ml"})
    assert "# the lab's project" in config_file().read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" = ", "\t=   ").replace('"spot"', '" Spot "').replace('"v4"', '"V4"'),
        lambda text: text.replace("refresh_interval", "Refresh-Interval").replace(
            "us-central2-b", "US-Central2-B"
        ),
    ],
)
def test_a_file_saved_another_way_reads_like_a_clean_one(saved):
    write(SAMPLE.read_text())
    clean = load_settings(), run_cli("preset", "list").stdout
    write(saved(SAMPLE.read_text()))
    assert run_cli("preset", "list").stdout == clean[1]
    assert [getattr(load_settings(), key) for key in KEYS] == [getattr(clean[0], key) for key in KEYS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("projcet = 'a'", ["projcet", "mean project"]),
        ("refresh_interval = 'fast'", ["refresh_interval", "a number"]),
        ("scheduling = 'sopt'", ["scheduling", "mean spot"]),
        ("request_timeout = 1e30", ["request_timeout", "to 1000000"]),
        ("project = ", ["not valid TOML"]),
        ("format = 2", ["newer"]),
        pytest.param("#" * 1_000_001, ["over 1 MB"], id="huge"),
    ],
)
def test_a_broken_file_is_explained_and_never_overwritten(text, words):
    write(text)
    said = run_cli("config", "set", "theme", "light", code=2).stderr
    assert all(word in said for word in [str(config_file()), *words]), said
    assert config_file().read_text() == text
    assert words[0] in run_cli("doctor", code=1).stdout


@given(
    st.sampled_from(sorted(KEYS)),
    st.text(st.characters()) | st.floats().map(str) | st.integers().map(str),
)
def test_any_typed_value_is_refused_or_reads_back(key, text):
    try:
        value = parse_value(key, text, "test")
    except BadInput:
        return
    store_setting((key,), value)
    assert getattr(load_settings(), key) == value


@given(*[st.integers(0, 99)] * 3)
def test_durations(hours, minutes, seconds):
    assert parse_duration(f"{hours}h {minutes}M{seconds}s") == hours * 3600 + minutes * 60 + seconds


@given(st.integers(0, 10**7).map(lambda tenths: tenths / 10) | st.integers(1, 5000).map(lambda n: n * 60.0))
def test_a_chosen_duration_is_shown_as_it_was_given(seconds):
    assert parse_duration(exact_duration(seconds)) == seconds


@pytest.mark.slow
def test_a_plan_does_not_round_its_interval(sim):
    sim.add_node("a")
    assert "retrying every 90s" in run_cli("recreate", "a", "--retry=90", "--dry-run").stdout


@pytest.mark.slow
def test_doctor_passes_a_good_set_up_and_prints_fixes_for_a_bad_one(sim, tmp_path):
    assert run_cli("doctor").stdout.count("✓") == 7
    (tmp_path / "key").write_text("junk")
    (tmp_path / "key").chmod(0o644)
    configure(ssh_key=tmp_path / "key", lock_dir=tmp_path / "key/locks")
    said = run_cli("doctor", code=1).stdout
    assert ("chmod 600" in said, "config set lock_dir" in said) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "script"),
    [
        ("bash", 'eval "$(tpu-tui completion bash)"; COMP_WORDS=(tpu-tui delete ll); COMP_CWORD=2; '
         '_tpu_tui_completion tpu-tui; echo "${COMPREPLY[@]}"'),
        ("zsh", 'compdef() { :; }; _describe() { print -l ${(P)3}; }; eval "$(tpu-tui completion zsh)"; '
         "words=(tpu-tui delete ll); CURRENT=3; _tpu_tui_completion"),
        ("fish", "tpu-tui completion fish | source; complete -C 'tpu-tui delete ll'"),
    ],
)  # fmt: skip
def test_completion_offers_names_from_the_last_listing(sim, shell, script):
    for name in ("llama", "other"):
        sim.add_node(name)
    run_cli("list")
    asked = len(sim.requests)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    offered = subprocess.run([need(shell), "-c", script], env=env, capture_output=True, text=True)
    assert ("llama" in offered.stdout, "other" in offered.stdout) == (True, False), offered
    assert len(sim.requests) == asked


DAMAGE = {
    "folder": Path.mkdir,
    "loop": lambda path: path.symlink_to(path),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "nul": lambda path: path.write_text('[core]\nproject = "a\0"\n'),
    "huge": lambda path: path.write_text("#" * 1_000_001),
    "long number": lambda path: path.write_text(f"ssh_wait = {'9' * 400}"),
    "endless number": lambda path: path.write_text(f"ssh_wait = {'9' * 5000}"),
    "password": lambda path: path.write_text("[proxy]\npassword canary\n"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.toml", "active_config", "configurations/config_default"])
def test_a_damaged_file_is_named(name, damage):
    path = config_file() if name == "config.toml" else config_dir() / name
    path.parent.mkdir(parents=True)
    DAMAGE[damage](path)
    with pytest.raises(BadInput, match=name) as raised:
        load_settings()
    assert "canary" not in str(raised.value) and len(str(raised.value)) < 600


def test_a_job_can_name_the_active_configuration_though_it_has_no_file():
    config_dir().mkdir()
    (config_dir() / "active_config").write_text("work")
    assert load_settings(load_settings().configuration).configuration == "work"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ('"$@" <&- >&- 2>&-', 0, ""),
        ('"$@" config list >/dev/full', 1, "No space left"),
        ('"$@" config get nonsense 2>/dev/full', 2, ""),
        ('PYTHONIOENCODING=latin-1 "$@" doctor', 0, "credentials"),
        ('mkdir gone; cd gone; rmdir ../gone; CLOUDSDK_CONFIG=near "$@" zones', 1, "folder has been removed"),
        ('touch file; XDG_STATE_HOME=$PWD/file "$@" doctor', 1, "XDG_STATE_HOME"),
        ('touch file; XDG_CONFIG_HOME=$PWD/file "$@" config set theme light', 1, "Cannot write"),
        ('"$@" list --project="My Project"', 2, "not a project ID"),
    ],
)
def test_local_trouble_gives_no_traceback(sim, script, code, words):
    if "/dev/full" in script and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    result = subprocess.run(["sh", "-c", script, "sh", *TPU_TUI], capture_output=True, encoding="latin-1")
    said = result.stdout + result.stderr
    assert (result.returncode, words in said) == (code, True), said
    assert "Traceback" not in said and "Exception" not in said
