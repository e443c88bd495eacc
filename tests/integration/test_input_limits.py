"""Input that exceeds each documented limit is refused within resource limits on memory, CPU time and disk."""

import gzip
import io
import json
import os
import resource
import zipfile

import duckdb
import polars as pl
import pytest
from backports import zstd

from coverage_engine.core.findings.aggregation import MAX_LISTED_RECORDS
from tests.helpers.cli import run_cli_process
from tests.helpers.workspace import format_time_offset, make_event

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "20s"\nallowed_lateness = "0s"\n'
VALID_LINE = json.dumps(make_event("e", "a", 1))
MIB = 1 << 20
OVERNESTED_JSON = "[" * 500_000 + "]" * 500_000
# If a guard fails, these end the process before it exhausts the machine. Each is several times the expected use.
RESOURCE_LIMITS = {resource.RLIMIT_DATA: 3_000 * MIB, resource.RLIMIT_CPU: 30, resource.RLIMIT_FSIZE: 1_000 * MIB}


def run_cli_with_limits(workspace, *arguments):
    """Run the CLI under `RESOURCE_LIMITS`, and assert that it leaves no traceback and no temporary file."""

    def set_resource_limits():
        for kind, limit in (*RESOURCE_LIMITS.items(), (resource.RLIMIT_CORE, 0)):
            resource.setrlimit(kind, (limit, limit))

    (temp_directory := workspace.directory / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(temp_directory), "POLARS_MAX_THREADS": "1"}
    process = run_cli_process(*arguments, cwd=workspace.directory, preexec_fn=set_resource_limits, env=environment)
    assert "Traceback" not in process.stderr, process.stderr
    assert list(temp_directory.iterdir()) == [], process.stderr
    return process


def make_sparse_file_writer(start, size=4_000 * MIB, end=""):
    """Return a function that writes `start`, a sparse run of NULs up to `size` bytes, and `end`."""

    def write_file(path):
        path.write_text(start)
        os.truncate(path, size)
        with path.open("a") as file:
            file.write(end)

    return write_file


def make_file_writer(build_content):
    return lambda path: path.write_bytes(build_content())


def build_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for number, content in enumerate(members):
            archive.writestr(f"{number}.jsonl", content)
    return buffer.getvalue()


def write_parquet_with_many_rows(path):
    rows = "SELECT 'a' AS subject, repeat('x', 5000) AS note FROM range(1000000)"
    duckdb.sql(f"COPY ({rows}) TO '{path}' (COMPRESSION zstd, STRING_DICTIONARY_PAGE_SIZE_LIMIT 100000)")


def write_parquet_with_long_rows(path):
    pl.select(subject=pl.repeat("x" * (4 * MIB), 3_000, dtype=pl.Categorical)).write_parquet(path, statistics=False)


EXPANSION_ERROR = "limit of 500 times its size"
OVERSIZED_FILES = {
    "line.jsonl": (make_sparse_file_writer(VALID_LINE + "\n{"), "a line is longer than the limit of 256 MiB"),
    "line.csv": (
        make_sparse_file_writer("subject,occurredAt\n" + "a,1\n" * 60),
        "a line is longer than a table's limit of 16 MiB",
    ),
    "header.csv": (make_sparse_file_writer("subject"), "a line is longer than a table's limit of 16 MiB"),
    "wide.csv": (make_file_writer(lambda: b"subject" + b",x" * 16_384 + b"\na\n"), "limit of 16,384 columns"),
    "sparse.csv": (make_file_writer(lambda: b"subject," + b"x" * 90_000 + b"\n" + b"a\n" * 50_000), EXPANSION_ERROR),
    "element.json": (
        make_sparse_file_writer(f'[{VALID_LINE}, {{"a": "', 300 * MIB, '"}]'),
        "An element is larger than the limit of 64 MiB",
    ),
    "bomb.gz": (make_file_writer(lambda: gzip.compress(b"\n" * 4 * MIB) * 120), EXPANSION_ERROR),
    "bomb.zst": (make_file_writer(lambda: zstd.compress(b"\n" * 16 * MIB) * 500), EXPANSION_ERROR),
    "members.zip": (make_file_writer(lambda: build_zip([b" " * 20 * MIB] * 14)), EXPANSION_ERROR),
    "bzip2.zip": (make_file_writer(lambda: build_zip([VALID_LINE], zipfile.ZIP_BZIP2)), "another method than deflate"),
    "nested.zip": (make_file_writer(lambda: build_zip([build_zip([VALID_LINE])])), "an archive within an archive"),
    "rows.parquet": (write_parquet_with_many_rows, EXPANSION_ERROR),
    "texts.parquet": (write_parquet_with_long_rows, "limit of 1 GiB"),
}
READERS = [
    *(("events", name) for name in OVERSIZED_FILES),
    *(("roster", name) for name in ("line.jsonl", "line.csv", "bomb.zst")),
    *(("init", name) for name in ("line.jsonl", "bomb.zst")),
]


@pytest.mark.long
@pytest.mark.parametrize(("reader", "name"), READERS)
def test_file_over_limit_is_refused(workspace, reader, name):
    write_file, expected_error = OVERSIZED_FILES[name]
    write_file(path := workspace.directory / name)
    workspace.write_policy(CADENCE_RULES + (f'expected = "{name}"' if reader == "roster" else ""))
    events = workspace.write_file("good.jsonl", VALID_LINE) if reader == "roster" else name
    process = run_cli_with_limits(
        workspace, *(["init", name] if reader == "init" else ["replay", workspace.policy, events])
    )
    path.unlink()
    assert process.returncode == 2, process.stderr
    assert name in process.stderr, process.stderr
    assert expected_error in process.stderr, process.stderr
    assert not (workspace.directory / "coverage.db").exists()


CLOUDEVENT_TEMPLATE = (
    '{"specversion": "1.0", "id": "%s", "source": "s", "type": "t", "subject": "a", "time": 1773216001, "x": %s}'
)
MATRIX_TEMPLATE = (
    '{"id": "%s", "type": "t", "subjectNodeId": "a", "occurredAt": "2026-03-11T08:00:01Z", "sourceRef": %s}'
)
OTLP_TEMPLATE = """{"timeUnixNano": "1773216001000000000", "traceId": "%s", "flags": %s,
    "attributes": [{"key": "subject", "value": {"stringValue": "a"}}]}""".replace("\n", "")
QAPU_TEMPLATE = (
    '{"event": "e", "context": {"stream_id": "%s", "device_id": "a", "device_time": 1773216001}, "data": %s}'
)
PLAIN_TEMPLATE = '{"id": "%s", "subject": "a", "occurredAt": 1773216001, "x": %s}'
TEMPLATES_BY_CASE = {
    "lines": ("plain", "%s\n%s", PLAIN_TEMPLATE),
    "array": ("plain", "[%s, %s]", PLAIN_TEMPLATE),
    "cloudevents": ("cloudevents", "[]\n[%s, %s]", CLOUDEVENT_TEMPLATE),
    "matrix": ("matrix", '{"producerId": "p", "events": [%s, %s]}', MATRIX_TEMPLATE),
    "otlp": ("otlp", '{"resourceLogs": [{"scopeLogs": [{"logRecords": [%s, %s]}]}]}', OTLP_TEMPLATE),
    "qapu": ("qapu", "%s\n%s", QAPU_TEMPLATE),
}


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize("case", TEMPLATES_BY_CASE)
@pytest.mark.parametrize("cause", ["nests deeper than the limit of 128", "larger than max_record_bytes"])
def test_record_over_limit_is_refused_alone(workspace, case, cause):
    format_, message_template, record_template = TEMPLATES_BY_CASE[case]
    value = OVERNESTED_JSON if "nests" in cause else json.dumps("x" * 9 * MIB)
    workspace.write_policy(CADENCE_RULES, f'[input]\nformat = "{format_}"')
    workspace.write_file(
        "a.jsonl", message_template % (record_template % ("good", 1), record_template % ("bad", value))
    )
    process = run_cli_with_limits(
        workspace, "replay", workspace.policy, "a.jsonl", "--ledger", workspace.ledger, "--json"
    )
    balance = json.loads(process.stdout)["run"]
    assert balance["accepted"] == 1
    assert balance["refused"] == 1
    assert cause in workspace.get_finding_fields("message")[0][0]


@pytest.mark.long
def test_oversized_line_within_line_limit_is_refused_as_record(workspace):
    make_sparse_file_writer(VALID_LINE + "\n{", 100 * MIB)(workspace.directory / "a.jsonl")
    process = run_cli_with_limits(
        workspace,
        "replay",
        workspace.write_policy(CADENCE_RULES).policy,
        "a.jsonl",
        "--ledger",
        workspace.ledger,
        "--json",
    )
    balance = json.loads(process.stdout)["run"]
    assert balance["accepted"] == 1
    assert balance["refused"] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("format_", "bundle"),
    [
        ("matrix", '{"producerId": "%s", "events": [%s]}'),
        ("otlp", '{"resourceLogs": [{"scopeLogs": [{"scope": {"name": "%s"}, "logRecords": [%s]}]}]}'),
    ],
    ids=["matrix", "otlp"],
)
def test_bundle_over_expansion_limit_is_refused(workspace, format_, bundle):
    workspace.write_file("a.jsonl", bundle % ("x" * MIB, ",".join(['{"a": 1}'] * 50_000)))
    process = run_cli_with_limits(
        workspace, "replay", workspace.write_policy(CADENCE_RULES, f'[input]\nformat = "{format_}"').policy, "a.jsonl"
    )
    assert process.returncode == 2, process.stderr
    assert "limit of 50 times its size" in process.stderr, process.stderr


@pytest.mark.long(except_cases=[0])
@pytest.mark.parametrize(
    ("write_file", "expected_error"),
    [
        (make_sparse_file_writer("[policy]"), "a policy's limit of 4 MiB"),
        (make_file_writer(lambda: f"a = {OVERNESTED_JSON}".encode()), "not valid TOML"),
        (make_file_writer(lambda: b"a = " + b"1" * 5_000), "not valid TOML"),
        (lambda path: path.write_text(f"{path.read_text()}where = 'a{'+a' * 400} > 1'"), "its SQL nests too deeply"),
    ],
    ids=["large", "deep", "long number", "deep SQL"],
)
def test_policy_over_limit_is_refused(workspace, write_file, expected_error):
    write_file(workspace.write_policy(CADENCE_RULES).policy)
    process = run_cli_with_limits(workspace, "check", workspace.policy)
    assert process.returncode == 2, process.stderr
    assert expected_error in process.stderr, process.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("write_file", "expected_error"),
    [
        (make_sparse_file_writer("{"), "limit of 64 MiB"),
        (make_file_writer(lambda: f'{{"sources": {OVERNESTED_JSON}}}'.encode()), "recursion limit"),
    ],
    ids=["large", "deep"],
)
def test_artifact_over_limit_fails_gate(workspace, write_file, expected_error):
    workspace.write_policy(CADENCE_RULES, '[[artifact]]\nid = "a"\nfile = "a.json"\nmax_age = "1d"').run_replay(
        [VALID_LINE]
    )
    write_file(workspace.directory / "a.json")
    process = run_cli_with_limits(workspace, "gate", workspace.policy, "--ledger", workspace.ledger, "--json")
    assert process.returncode == 1, process.stdout
    assert expected_error in process.stdout, process.stdout


@pytest.mark.long
def test_overnested_roster_is_refused(workspace):
    workspace.write_policy(CADENCE_RULES + 'expected = "r.jsonl"').write_file(
        "r.jsonl", f'{{"subject": "a", "x": {OVERNESTED_JSON}}}'
    )
    process = run_cli_with_limits(workspace, "check", workspace.policy)
    assert process.returncode == 2, process.stderr
    assert "r.jsonl, row 1: it nests deeper" in process.stderr, process.stderr


@pytest.mark.long
def test_large_declaration_among_many_events_fits_memory_limit(workspace):
    subjects = [f"doc-{number:09}" for number in range(40_000)]
    declaration = make_event(
        "d", None, 0, type="Declared", batch="b", deadline=format_time_offset(100), subjects=subjects
    )
    workspace.write_file(
        "events.jsonl", [declaration, *(make_event(subject, subject, 1, batch="b") for subject in subjects[1:])]
    )
    workspace.write_policy(
        'kind = "population"\ndeclared_by = "Declared"\ngroup_by = "batch"\nallowed_lateness = "0s"\n'
    )
    process = run_cli_with_limits(
        workspace, "replay", workspace.policy, "events.jsonl", "--final", "--ledger", workspace.ledger
    )
    assert process.returncode == 0, process.stderr
    assert workspace.get_assessment_fields("expected", "observed") == [(40_000, 39_999)]


def test_finding_counts_all_records_and_lists_up_to_limit(workspace):
    invalid_lines = [f"broken {number}" for number in range(MAX_LISTED_RECORDS + 5)]
    workspace.write_policy(CADENCE_RULES).run_replay([make_event("e", "a", 1), *invalid_lines])
    (finding,) = workspace.query_ledger("findings")
    assert finding["count"] == len(invalid_lines)
    assert [record["text"] for record in finding["records"]] == invalid_lines[:MAX_LISTED_RECORDS]
    assert [row["content"] for row in workspace.query_ledger("refused")] == invalid_lines
