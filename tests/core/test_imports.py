"""What import-linter's layers cannot say."""

import graphlib
import subprocess
import sys

import grimp
import pytest


def test_no_module_imports_itself_in_a_circle_even_for_type_checking():
    graph = grimp.build_graph("tpu_tui", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


@pytest.mark.slow
def test_the_first_frame_waits_for_no_job_record_api_or_dialog():
    program = "import sys, tpu_tui.cli.main, tpu_tui.ui.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    later = ["ops.records.plan", "cloud.source", "cloud.changes", "ui.screens", "remote.ssh"]
    assert "tpu_tui.ui.main" in loaded
    assert [name for name in later if f"tpu_tui.{name}" in loaded] == []
