"""The live worker as a plain Bytewax dataflow. This is the form for a cluster on several hosts.

python -m bytewax.run "flows.worker:flow('policy.toml', ledger='postgresql://db/coverage')" -i 0 -a "one:2101;two:2101"
"""

import logging
from typing import Any

from bytewax.dataflow import Dataflow

from coverage_engine import Worker, load_policy
from coverage_engine.logging_config import log_to_stderr
from coverage_engine.runtime import install_stop_handler


def flow(policy: str, *inputs: str, **options: Any) -> Dataflow:
    """Returns the dataflow. `policy` is a path, and `options` are those of `Worker`: `ledger` and `start`."""
    worker = Worker(load_policy(policy), inputs, **options)
    log_to_stderr(logging.INFO)
    install_stop_handler(worker.stop)
    return worker.flow()
