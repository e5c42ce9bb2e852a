"""The simulator's Cloud Storage, as Google's own clients find it."""

import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

import pytest
import requests
from google.api_core import exceptions
from google.cloud import storage
from google.oauth2.credentials import Credentials

from tests.support.helpers import need
from tpu_tui.sim.faults import VERBS
from tpu_tui.sim.identity import COLLEAGUE, OWNER

BINARY = bytes(range(256)) + b"\r\n--\r\n\n"


def bucket_of(sim, account=OWNER, **token):
    return storage.Client(sim.project, Credentials(sim.token(account, **token))).bucket("lab")


@pytest.fixture
def lab(sim):
    sim.storage.add_bucket("lab")
    return bucket_of(sim)


def test_no_two_services_share_a_verb():
    assert len(set(VERBS)) == len(VERBS)


@pytest.mark.slow
def test_gcloud_makes_a_bucket_grants_access_and_writes_on_conditions(sim):
    where = [need("gcloud"), "info", "--format=value(basic.python_location,installation.sdk_root)"]
    python, sdk = subprocess.run(where, check=True, capture_output=True, text=True).stdout.strip().split("\t")
    Path("a").write_bytes(BINARY)
    lines = [
        "buckets create gs://lab --location=us-central2 --soft-delete-duration=0",
        f"buckets add-iam-policy-binding gs://lab --member=user:{COLLEAGUE} --role=roles/storage.objectUser",
        "cp a gs://lab/locks/a --if-generation-match=0 --custom-metadata=holder=me",
        "cp a gs://lab/passing",
        "rm gs://lab/passing",
        "cp gs://lab/locks/a b",
        "ls gs://lab/** --json",
        "cp a gs://lab/locks/a --if-generation-match=0",
    ]
    command = [python, Path(__file__).parents[1] / "core/gcloud_in_turn.py", sdk]
    given = json.dumps([["storage", *line.split()] for line in lines])
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    last = done.stderr.rpartition("$ gcloud storage ")[2]
    assert last.startswith(lines[-1]) and "412" in last, done.stderr
    assert '"holder": "me"' in done.stdout and list(sim.storage.contents("lab")) == ["locks/a"]
    assert Path("b").read_bytes() == BINARY == bucket_of(sim, COLLEAGUE).blob("locks/a").download_as_bytes()


def test_every_call_on_an_object_honours_its_conditions(lab):
    blob = lab.blob("locks/a b?é")
    blob.upload_from_string(b"one", if_generation_match=0)
    stale = blob.generation
    blob.upload_from_string(BINARY, if_generation_match=stale)
    assert blob.generation > stale
    for wrong in (0, stale):
        for call in ("reload", "patch", "delete", "download_as_bytes"):
            with pytest.raises(exceptions.PreconditionFailed):
                getattr(lab.blob(blob.name), call)(if_generation_match=wrong)
        with pytest.raises(exceptions.PreconditionFailed):
            lab.blob(blob.name).upload_from_string(b"lost", if_generation_match=wrong)
    with pytest.raises(exceptions.NotModified):
        blob.reload(if_generation_not_match=blob.generation)
    with pytest.raises(exceptions.NotFound):
        lab.blob(blob.name, generation=stale).download_as_bytes()
    assert (blob.download_as_bytes(), blob.download_as_bytes(start=2, end=4)) == (BINARY, BINARY[2:5])

    generation = blob.generation
    for version, change in enumerate([{"holder": "me", "note": "x"}, {"note": None}], 1):
        blob.metadata = change
        blob.patch(if_metageneration_match=version)
    assert (blob.metadata, blob.generation, blob.metageneration) == ({"holder": "me"}, generation, 3)
    with pytest.raises(exceptions.PreconditionFailed):
        blob.patch(if_metageneration_match=2)

    blob.delete(if_generation_match=generation)
    with pytest.raises(exceptions.NotFound):
        lab.blob(blob.name).delete(if_generation_match=generation)
    with pytest.raises(exceptions.PreconditionFailed):
        lab.blob(blob.name).upload_from_string(b"late", if_generation_match=generation)


def test_of_many_who_create_at_once_one_wins(sim, lab):
    def claim(number):
        with suppress(exceptions.PreconditionFailed):
            lab.blob("lock").upload_from_string(str(number), if_generation_match=0)
            return str(number).encode()

    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(claim, range(16)))) == [sim.storage.contents("lab")["lock"]]


def test_a_resumable_upload_shows_nothing_until_its_end_and_is_judged_then(sim, lab):
    content = BINARY * 1100
    lab.blob("big", chunk_size=1 << 18).upload_from_file(io.BytesIO(content), if_generation_match=0)
    with (
        pytest.raises(Exception, match="412"),
        lab.blob("b", 1 << 18).open("wb", if_generation_match=0) as file,
    ):
        file.write(content)
        assert sim.storage.contents("lab") == {"big": content}
        sim.storage.put("lab", "b", b"first")
    assert sim.storage.contents("lab")["b"] == b"first"


def test_a_listing_has_pages_folders_metadata_and_googles_time(sim, lab):
    sim.storage.page_size = 2
    for name in ("locks/a", "locks/b", "locks/old/c", "locks/old/d", "runs/e"):
        sim.storage.put("lab", name, holder=name[-1])
    listing = lab.list_blobs(prefix="locks/", delimiter="/")
    found = list(listing)
    assert ([each.metadata["holder"] for each in found], listing.prefixes) == (["a", "b"], {"locks/old/"})
    assert [each.metadata for each in lab.list_blobs(prefix="runs", fields="items(name)")] == [None]
    reply = requests.get(found[0].self_link, headers={"Authorization": f"Bearer {sim.token()}"})
    assert parsedate_to_datetime(reply.headers["Date"]) >= found[0].updated.replace(microsecond=0)


@pytest.mark.parametrize(
    ("role", "allowed"),
    [
        (None, []),
        ("objectViewer", ["read", "list"]),
        ("objectCreator", ["create"]),
        ("objectAdmin", ["read", "list", "create", "replace", "delete"]),
        ("admin", ["read", "list", "create", "replace", "delete", "describe"]),
    ],
)
def test_each_person_may_do_what_their_role_allows(sim, lab, role, allowed):
    sim.storage.put("lab", "a")
    if role:
        sim.storage.grant("lab", COLLEAGUE, role)
    theirs, done = bucket_of(sim, COLLEAGUE), []
    for name, call in {
        "read": theirs.blob("a").download_as_bytes,
        "list": lambda: list(theirs.list_blobs()),
        "create": lambda: theirs.blob("b").upload_from_string(""),
        "replace": lambda: theirs.blob("a").upload_from_string(""),
        "delete": theirs.blob("a").delete,
        "describe": theirs.reload,
    }.items():
        with suppress(exceptions.Forbidden):
            call()
            done.append(name)
    assert done == allowed


def test_scopes_late_grants_and_the_rate_of_writes_all_refuse(sim, lab):
    reader = bucket_of(sim, scopes=["https://www.googleapis.com/auth/devstorage.read_only"])
    assert list(reader.list_blobs()) == []
    with pytest.raises(exceptions.Forbidden):
        reader.blob("a").upload_from_string("")
    sim.storage.grant_delay = sim.storage.write_gap = 3600
    sim.storage.grant("lab", COLLEAGUE)
    with pytest.raises(exceptions.Forbidden):
        list(bucket_of(sim, COLLEAGUE).list_blobs())
    lab.blob("a").upload_from_string("")
    with pytest.raises(exceptions.TooManyRequests):
        lab.blob("a").upload_from_string("", retry=None)


@pytest.mark.parametrize(
    ("fault", "error", "written"),
    [
        ("lost_reply", requests.ConnectionError, True),
        ("lost_request", requests.ConnectionError, False),
        ("rate_limit", exceptions.TooManyRequests, False),
        ("outage", exceptions.ServiceUnavailable, False),
    ],
)
def test_faults_strike_the_object_that_they_name(sim, lab, fault, error, written):
    sim.fail(fault, "storage", name="lock")
    lab.blob("other").upload_from_string("", retry=None)
    with pytest.raises(error):
        lab.blob("lock").upload_from_string("", retry=None)
    assert lab.blob("lock").exists() == written
