"""Each kind of contract and each format, against plain receipts. See docs/benchmark.md."""

import argparse
import json
import statistics

from . import envelopes, lifecycles, sequences, workloads
from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, measure_command, reset_ledger, warm_page_cache

GENERATORS = lifecycles.GENERATORS | sequences.GENERATORS | envelopes.GENERATORS


def measure_replay(workload: workloads.Workload) -> tuple[float, float]:
    """Return the throughput in records per second, and the peak memory in megabytes."""
    inputs = workload.policy, workload.events
    warm_page_cache(workload.events)
    measurement = measure_command(ENGINE_EXECUTABLE, "replay", *inputs, "--final", "--json", "--ledger", reset_ledger())
    run = json.loads(measurement.output)["run"]
    if run["refused"] or run["collisions"]:
        raise SystemExit(f"{workload.name}: records were refused or collided, which invalidates the result: {run}")
    return run["read"] / measurement.seconds, measurement.peak_megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(GENERATORS))
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    receipts = workloads.generate_workload("receipts", options.events, options.seed, WORK_DIRECTORY)
    selected_workloads = [
        workloads.generate_workload(name, options.events, options.seed, WORK_DIRECTORY, GENERATORS)
        for name in options.workloads
    ]
    print("\nEach kind and format, against the plain receipts that ran just before and after it")
    baseline_rates = [measure_replay(receipts)[0]]
    for workload in selected_workloads:
        runs, ratios = [], []
        for _ in range(options.runs):
            runs.append(measure_replay(workload))
            baseline_rates.append(measure_replay(receipts)[0])
            ratios.append(runs[-1][0] / statistics.mean(baseline_rates[-2:]))
        rate, peak_megabytes = (
            statistics.median(rate for rate, _ in runs),
            max(peak_megabytes for _, peak_megabytes in runs),
        )
        ratio = f"{statistics.median(ratios):.2f} of receipts ({', '.join(f'{ratio:.2f}' for ratio in ratios)})"
        print(f"  {workload.name:<13}{rate:>9,.0f} events/s   {ratio}   {peak_megabytes:,.0f} MB", flush=True)
    print(f"  {'receipts':<13}{statistics.median(baseline_rates):>9,.0f} events/s")


if __name__ == "__main__":
    main()
