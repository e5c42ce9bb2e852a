from tests.soak.night import night, passed


def test_a_short_night(ssh_sim, tmp_path):
    (folder := tmp_path / "night").mkdir()
    result = night(ssh_sim, folder, launches=5, events=14, seed=2)
    assert passed(result), result
    assert result["kills"] and result["graceful preemptions"] and result["reboots"]
