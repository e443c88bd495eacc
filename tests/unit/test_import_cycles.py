"""`lint-imports` orders the packages. This test covers the modules inside them."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_modules_import_no_cycle():
    graph = grimp.build_graph("coverage_engine", cache_dir=None)
    imports_by_module = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "coverage_engine.core.assessor" in imports_by_module
    try:
        TopologicalSorter(imports_by_module).prepare()
    except CycleError as error:
        pytest.fail(f"Import cycle: {' <- '.join(error.args[1])}")
