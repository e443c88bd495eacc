"""A replay as a plain Bytewax dataflow.

python -m bytewax.run "flows.replay:flow('config/nordic/policy.toml', 'config/nordic/events.jsonl', final=True)"
"""

from typing import Any

from bytewax.dataflow import Dataflow

from coverage_engine import Replay, load_policy


def flow(policy: str, *inputs: str, **options: Any) -> Dataflow:
    """Returns the dataflow. `policy` is a path, and `options` are those of `replay`, such as `ledger` or `final`."""
    return Replay(load_policy(policy), inputs, **options).flow()
