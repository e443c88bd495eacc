"""Generates seeded record streams, and compares the engine's output with the reference model's."""

import math
import tempfile
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from coverage_engine import Selection
from tests.helpers.workspace import Workspace, format_time_offset, parse_time_offset
from tests.reference_model.core import compute_history

SPAN_SECONDS, MAX_SKEW_SECONDS, GRID_SECONDS = 600, 30, 5
TICKS = range(-SPAN_SECONDS, 3 * SPAN_SECONDS, GRID_SECONDS)
SUBJECTS = ["a", "b", "c", "007", "7"]
JSON_KEYS = {"group": "correlationId", "cause": "causationId", "occurred": "occurredAt", "observed": "observedAt"}
SEEDS = st.integers(0, 2**32)
with_fewer_examples = settings(max_examples=max(1, settings().max_examples // 4))


def make_timed_record(rng, number):
    occurred = rng.randrange(0, SPAN_SECONDS, GRID_SECONDS) + rng.choice([0, 0, 0.25])
    delay = rng.choice([0, 0, 0.5, 5, 20, 60, 200, 400, -20])
    return {"id": f"e{number}", "occurred": occurred, "observed": occurred + delay}


def inject_faults(rng, records):
    """Return `records` with added duplicates, collisions, retractions and skewed timestamps."""
    for number, original in enumerate(rng.choices(records, k=len(records) // 3)):
        later = original["observed"] + rng.choice([0, 5, 100, 500])
        match rng.choice(["resend", "resend", "collide", "retract", "skew"]):
            case "resend":
                records.append(original | {"observed": later})
            case "collide":
                other = rng.choice(records) | {"id": original["id"]}
                if "cause" not in other:
                    records += [other | {"observed": max(later, other["occurred"])}] * rng.choice([1, 2])
            case "retract":
                records.append(make_timed_record(rng, f"r{number}") | {"type": "Retracted", "retracts": original["id"]})
            case "skew":
                records.append(original | {"id": f"s{number}", "occurred": original["observed"] + MAX_SKEW_SECONDS + 1})
    return records


def generate_batch_records(rng, by_subject):
    tenants, records = rng.choice([[None], [None, "x"]]), []
    for number in range(rng.randint(5, 45)):
        record = make_timed_record(rng, number) | {"group": rng.choice(["g1", "g2"]), "tenant": rng.choice(tenants)}
        if rng.random() < 0.15:
            size = {"subjects": rng.sample(SUBJECTS, rng.randint(0, 5))}
            size = size if by_subject or rng.random() < 0.7 else {"count": rng.randint(0, 5)}
            record |= {"type": "Declared", "deadline": rng.randrange(0, SPAN_SECONDS, GRID_SECONDS), **size}
        else:
            record |= {"type": rng.choice(["Generated", "Accepted", "Rejected"]), "subject": rng.choice(SUBJECTS)}
            causes = [other["id"] for other in records if other.get("subject") == record["subject"]]
            record |= {"cause": rng.choice(causes)} if causes and rng.random() < 0.4 else {}
        records.append(record)
    return records


def generate_reading_records(rng):
    base = rng.choice([0, 1e9])
    return [
        make_timed_record(rng, number) | {"type": "Reading", "subject": rng.choice(SUBJECTS[:3])}
        | {"value": rng.choice([None, base + rng.random(), base + rng.randint(-5, 5)])}
        for number in range(rng.randint(3, 45))
    ]  # fmt: skip


def format_roster_lines(roster):
    return ["subject,valid_from,valid_to,every"] + [
        ",".join(
            [
                subject,
                *(format_time_offset(time) if math.isfinite(time) else "" for time in (low, high)),
                f"{every}s" if every else "",
            ]
        )
        for subject, (low, high, every) in roster.items()
    ]


def record_to_json(record):
    timed_keys = ("occurred", "observed", "deadline", "period")
    return {
        JSON_KEYS.get(key, key): format_time_offset(value) if key in timed_keys else value
        for key, value in record.items()
    }


def compare_with_model(
    rng, records, contract, contract_toml, prepare_workspace=lambda workspace: None, ticks=TICKS, lateness=None
):
    """Assert that the engine assesses `records` as the model `contract` does, under options drawn from `rng`.

    `prepare_workspace` may add files. Returns the findings, the replay's `until` and the allowed lateness.
    """
    has_retractions = rng.random() < 0.5
    records = [record for record in inject_faults(rng, records) if has_retractions or record["type"] != "Retracted"]
    rng.shuffle(records)
    lateness = rng.choice([0, 30, 120]) if lateness is None else lateness
    amend, horizon = rng.random() < 0.7, rng.choice([60, 86_400])
    observed_times = [
        record["observed"] for record in records if record["occurred"] <= record["observed"] + MAX_SKEW_SECONDS
    ]
    first_tick = math.ceil(min(observed_times))
    first_grid_tick = first_tick + -first_tick % GRID_SECONDS
    until = rng.choice([None, None, rng.randrange(first_grid_tick, 2 * SPAN_SECONDS, GRID_SECONDS)])
    expected, expected_open, dispositions = compute_history(
        records, contract, lateness, amend, ticks, horizon, MAX_SKEW_SECONDS, until
    )
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory).write_policy(
            f'{contract_toml}\nwatermark_delay = "{contract.delay}s"\nallowed_lateness = "{lateness}s"\n'
            f'after_stable = "{"amend" if amend else "report"}"',
            tables='[input]\nretracted_by = "Retracted"' if has_retractions else "",
            settings=f'identity_horizon = "{horizon}s"\nmax_clock_skew = "{MAX_SKEW_SECONDS}s"',
        )
        prepare_workspace(workspace)
        split_index = rng.randint(0, len(records))
        files = [[record_to_json(record) for record in part] for part in (records[:split_index], records[split_index:])]
        end = {"final": True} if until is None else {"until": format_time_offset(until)}
        last_time = max(observed_times) if until is None else min(max(observed_times), until)
        last_tick = max(first_tick, int(last_time))
        resume_points = sorted(rng.randint(first_tick, last_tick) for _ in range(rng.randint(0, 2)))
        for options in [*({"until": format_time_offset(resume_point)} for resume_point in resume_points), end]:
            workspace.run_replay(
                *files, workers=rng.choice([1, 1, 3]), step_bytes=rng.choice([300, 1_500, 10**8]), **options
            )
        assert_assessments_match(workspace, expected, expected_open, rng)
        findings = workspace.query_ledger("findings")
        workspace.ledger = workspace.directory / "at-once.db"
        run = workspace.run_replay(*files, **end)
        assert findings == workspace.query_ledger("findings")
        if until is None:
            assert_dispositions_match(run.balance, findings, dispositions)
    return findings, until, lateness


def assert_dispositions_match(balance, findings, dispositions):
    """Assert that a replay's `balance` and `findings` agree with the model's record counts by disposition."""
    assert balance == {
        "accepted": dispositions["accepted"],
        "duplicates": dispositions["duplicate"],
        "collisions": dispositions["collision"],
        "refused": dispositions["refused"],
        "irrelevant": 0,
    }
    finding_counts = Counter()
    for finding in findings:
        finding_counts[finding["kind"]] += finding["count"]
    assert finding_counts["collision"] == dispositions["collision"]
    assert finding_counts["clock_skew"] == dispositions["refused"]


def get_scope_key(row, scopes):
    """Return the model's key for an exported `row`. A batch's key has no window."""
    batch = row["tenant"], row["group"], None
    return batch if batch in scopes else (*batch[:2], parse_time_offset(row["window_start"]))


def assert_row_matches(row, expected_row):
    row = row | {name: parse_time_offset(row[name]) for name in ("deadline", "known_at")}
    names = expected_row.keys() - {"trigger_values", "missing_items", "readings", "stats", "window_end"}
    assert {name: row[name] for name in names} == {name: expected_row[name] for name in names}, row["group"]
    if "stats" in expected_row:
        statistics = {name: value and pytest.approx(value, rel=1e-9) for name, value in expected_row["stats"].items()}
        assert row["stats"]["value"] == statistics


def assert_assessments_match(workspace, expected, expected_open, rng):
    rows_by_scope, rows = defaultdict(list), workspace.query_ledger("assessments")
    for row in rows:
        rows_by_scope[get_scope_key(row, expected)].append(row)
    assert rows_by_scope.keys() == expected.keys()
    for scope, revisions in expected.items():
        assert [parse_time_offset(row["known_at"]) for row in rows_by_scope[scope]] == [
            expected_row["known_at"] for expected_row in revisions
        ], scope
        for row, expected_row in zip(rows_by_scope[scope], revisions, strict=True):
            assert_row_matches(row, expected_row)
    still_open = {get_scope_key(row, expected_open): row for row in workspace.query_ledger("open_scopes")}
    assert still_open.keys() == expected_open.keys()
    for scope, expected_row in expected_open.items():
        assert_row_matches(still_open[scope], expected_row)
    latest_rows = [*workspace.query_ledger("assessments", current=True), *still_open.values()]
    states = Counter(("stable" if row["is_stable"] else row["status"], row["verdict"]) for row in latest_rows)
    assert {(row["status"], row["verdict"]): row["scopes"] for row in workspace.query_ledger("scope_counts")} == states
    for row in rng.sample(rows, min(3, len(rows))):
        expected_row = expected[get_scope_key(row, expected)][row["revision"] - 1]
        gaps = [
            gap
            for gap in workspace.query_ledger("missing", Selection.from_assessment_id(row["id"]))
            if gap["deadline"] or gap["slots"]
        ]
        if row["stats"]:
            spans = [
                (int(parse_time_offset(gap["gap_start"])), int(parse_time_offset(gap["gap_end"])), gap["slots"])
                for gap in gaps
            ]
            assert [
                slot for low, high, slot_count in spans for slot in range(low, high, (high - low) // slot_count)
            ] == expected_row["missing_items"]
        elif "numbers seen" in row["statement"]:
            numbers = [number for gap in gaps for number in range(gap["first_number"], gap["last_number"] + 1)]
            assert sorted(numbers) == expected_row["missing_items"]
        elif expected_row["missing_items"]:
            assert sorted(gap["subject"] for gap in gaps) == expected_row["missing_items"]
