"""The `coverage-engine` command-line interface, which wraps the Python API."""

import sys

from ..runtime import exclude_imports_from_gc, tune_process, use_single_malloc_arena


def main() -> None:
    """Configure the process, then import and run the CLI. This is the entry point of `coverage-engine`."""
    tune_process(is_service=sys.argv[1:2] in (["run"], ["serve"]))
    with exclude_imports_from_gc():
        from .app import run_cli
    use_single_malloc_arena()  # after the imports, so that a Kafka replay can still revert it
    run_cli()
