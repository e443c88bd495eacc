"""Shared fixtures, the Hypothesis profile, and the `--quick` selection."""

import gc
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.helpers.services import CREATED_DATABASES, create_database, execute_admin_sql
from tests.helpers.workspace import Workspace

DEFAULT_EXAMPLE_COUNT, QUICK_EXAMPLE_COUNT = 15, 1


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests marked `long`, and draw fewer examples")


def pytest_configure(config):
    # EXAMPLES=500 searches further. The examples are the same on every run.
    example_count = QUICK_EXAMPLE_COUNT if config.getoption("quick") else DEFAULT_EXAMPLE_COUNT
    settings.register_profile(
        "seeded",
        max_examples=int(os.environ.get("EXAMPLES", example_count)),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With `--quick`, deselect the `long` tests. `except_cases` indexes the cases that `-m` and `-k` have left."""
    if not config.getoption("quick"):
        return
    selected, deselected, case_counts = [], [], Counter()
    for item in items:
        marker, function_id = item.get_closest_marker("long"), (item.path, item.originalname)
        is_quick = marker is None or case_counts[function_id] in marker.kwargs.get("except_cases", ())
        (selected if is_quick else deselected).append(item)
        case_counts[function_id] += 1
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_collection_finish():
    gc.freeze()  # the collector need not rescan the imported modules in every test


@pytest.fixture(scope="session", autouse=True)
def _drop_databases():
    yield
    for name in CREATED_DATABASES:
        execute_admin_sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def workspace_per_database(tmp_path, request):
    workspace = Workspace(tmp_path)
    if request.param == "postgresql":
        workspace.ledger = create_database()
    return workspace
