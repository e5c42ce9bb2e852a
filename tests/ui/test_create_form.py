"""Bad defaults and absurd values are messages in the form."""

import pytest

from tests.support.pilot import running_app


@pytest.mark.slow
async def test_a_region_as_the_default_zone_and_too_many_slices(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", "us-central1")
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("n")
        await user.sees("'us-central1' is not a zone")
        form = user.app.screen
        await user.loaded()
        await user.press("tab", "enter", "down", "enter")
        await user.sees("tpu-vm create")
        form.query_one("#node_count").value = "257"
        await user.sees("Give 2 to 256")
        form.query_one("#node_count").value = "2"
        form.query_one("#node_prefix").value = "part"
        await user.sees("queued-resources create", "--node-prefix=part")
