"""What 0.2.0 stored of a watch's end reads as the outcome, then its cause."""

import pytest

from tpu_tui.ops.records.last_words import event_words, reworded


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("Stood down: its run has ended.", "Finished."),
        ("Done: its run has ended. The TPU is deleted.", "Finished. The TPU is deleted."),
        ("Stood down: its run has failed: worker 1 exited 3.", "Failed: worker 1 exited 3."),
        ("Stood down: its run has ended: it was killed.", "Ended: its run has ended: it was killed."),
        ("Stood down: you deleted pod.", "Ended: you deleted pod."),
        ("pod is back.", "pod is back."),
    ],
)
def test_a_journal(stored, shown):
    assert reworded(stored) == shown


@pytest.mark.parametrize(
    ("stored", "shown", "word"),
    [
        ("Stopped watching pod: its run has ended. Fetched out.", "pod finished. Fetched out.", "finished"),
        ("Stopped watching pod: its run has failed: code 3.", "pod failed: code 3.", "failed"),
        ("Stopped watching failed: someone deleted it.", None, "watch ended"),
    ],
)
def test_an_event(stored, shown, word):
    assert reworded(stored) == (shown or stored)
    assert event_words("stood_down", reworded(stored)) == word
