"""`reassess` against a fresh replay under the same new policy; and what `verify`, `advise` and `prune` take.

    python -m benchmarks.auditing [--events 5000000] [--runs 3]

It fails unless the reassessed history exports what the fresh one does.
"""

import argparse
import shutil
from pathlib import Path

import polars as pl

from coverage_engine import Ledger, Selection

from .measuring import ENGINE_EXECUTABLE, WORK_DIRECTORY, Measurement, measure_command, reset_ledger
from .workloads import GENERATORS, generate_workload

_POLICY_EDITS = {
    "version = 1": "version = 2",
    'allowed_lateness = "20m"': 'watermark_delay = "2m"\nallowed_lateness = "10m"',
}


def _write_next_policy_version(policy: Path) -> Path:
    text = policy.read_text()
    for old, new in _POLICY_EDITS.items():
        text = text.replace(old, new)
    policy.with_name("policy-2.toml").write_text(text)
    return policy.with_name("policy-2.toml")


def _copy_ledger(ledger: Path) -> Path:
    return Path(shutil.copy(ledger, reset_ledger("copy.db")))


def _check_histories_equal(reassessed: Path, fresh: Path) -> None:
    """Exit unless both ledgers export the same rows. Statistics may differ by a relative 1e-9."""
    with Ledger(reassessed) as reassessed_ledger, Ledger(fresh) as replayed_ledger:
        reassessed_rows, replayed_rows = (
            ledger.assessments(Selection(version=2)) for ledger in (reassessed_ledger, replayed_ledger)
        )
        statistics = pl.col("stats").str.extract_all(r"-?[0-9][0-9.e+-]*").explode().cast(pl.Float64)
        reassessed_values, replayed_values = (
            rows.select(statistics).to_series() for rows in (reassessed_rows, replayed_rows)
        )
        if not (
            reassessed_rows.drop("stats").equals(replayed_rows.drop("stats"))
            and ((reassessed_values - replayed_values).abs() <= 1e-9 * replayed_values.abs()).all()
            and reassessed_ledger.findings(Selection(version=2)).equals(replayed_ledger.findings())
        ):
            raise SystemExit(f"The history in {reassessed} differs from the replayed one in {fresh}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| workload | command | seconds | records/s | peak MB |\n| --- | --- | --- | --- | --- |")
    for name in GENERATORS:
        workload, ledger = generate_workload(name, options.events, 1, WORK_DIRECTORY), reset_ledger()
        next_policy = _write_next_policy_version(workload.policy)
        measure_command(ENGINE_EXECUTABLE, "replay", workload.policy, workload.events, "--final", "--ledger", ledger)
        runs: dict[str, list[Measurement]] = {}
        for _ in range(options.runs):
            fresh = reset_ledger("fresh.db")
            for command, *arguments in (
                ("replay", next_policy, workload.events, "--final", "--ledger", fresh),
                ("verify", "--ledger", ledger),
                ("advise", "--ledger", ledger),
                ("prune", "--before", "2100-01-01T00:00:00Z", "--yes", "--ledger", _copy_ledger(ledger)),
            ):
                runs.setdefault(str(command), []).append(measure_command(ENGINE_EXECUTABLE, command, *arguments))
            reassessed = _copy_ledger(ledger)
            runs.setdefault("reassess", []).append(
                measure_command(ENGINE_EXECUTABLE, "reassess", next_policy, "--ledger", reassessed)
            )
        _check_histories_equal(reassessed, fresh)
        for command in ("replay", "reassess", "verify", "advise", "prune"):
            fastest = min(runs[command], key=lambda run: run.seconds)
            rate = workload.record_count / fastest.seconds
            print(
                f"| {name} | `{command}` | {fastest.seconds:.1f} | {rate:,.0f} | {fastest.peak_megabytes:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
