"""What import-linter's layers cannot say."""

import graphlib

import grimp


def test_no_module_imports_itself_in_a_circle_even_for_type_checking():
    graph = grimp.build_graph("tpu_tui", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)
