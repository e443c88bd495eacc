"""Which alerts a history raises, and what their make_receiver are sent."""

import base64
import json
import time
from contextlib import closing

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from coverage_engine import CoverageError, Replay, UsageError, load_policy
from coverage_engine.clock import get_wall_clock
from coverage_engine.jobs import replay
from coverage_engine.ledger.acknowledgements import acknowledge_alerts
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.query.alerts import list_alerts
from coverage_engine.sinks import background_task
from tests.helpers.services import WorkerProcess, create_database, format_epoch, get_workers, wait_for_clock, wait_until
from tests.helpers.webhook_server import WebhookServer
from tests.helpers.workspace import CONFIG, format_time_offset, make_event, parse_time_offset

CADENCE_RULES = 'kind = "cadence"\nwindow = "1m"\nevery = "30s"\nallowed_lateness = "1m"\nexpected = "roster.csv"\n'
NORDIC_DIRECTORY = CONFIG / "nordic"
FIRING, RESOLVED = "alert.firing", "alert.resolved"
SECRET = "whsec_" + base64.b64encode(b"a key of twenty-four bytes").decode()

on_both_databases = pytest.mark.parametrize(
    "database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.services)], indirect=True
)


@pytest.fixture
def database(workspace, request):
    if request.param == "postgresql":
        workspace.ledger = create_database()


@pytest.fixture
def make_receiver():
    created = []

    def create_receiver(*arguments):
        created.append(WebhookServer(*arguments))
        return created[-1]

    yield create_receiver
    for receiver in created:
        receiver.close()


@pytest.fixture
def receiver(make_receiver):
    return make_receiver().start()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(background_task, "_MIN_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(replay, "SINK_OUTAGE_TIMEOUT_SECONDS", 1)


def replay_nordic_example(workspace, tables, **options):
    workspace.write_file("policy.toml", f"{(NORDIC_DIRECTORY / 'policy.toml').read_text()}\n{tables}")
    return workspace.run_replay(NORDIC_DIRECTORY / "events.jsonl", **{"announce": True} | options)


def write_roster_policy(workspace, tables, subjects, rules=CADENCE_RULES):
    workspace.write_policy(rules, tables).write_file(
        "roster.csv", "subject\n" + "".join(f"{subject}\n" for subject in subjects)
    )


def make_readings(subjects, occurred, observed=None):
    return [make_event(f"{subject}@{second}", subject, second, observed) for second in occurred for subject in subjects]


def get_alert_timeline(receiver):
    return [
        (parse_time_offset(body["timestamp"]), body["type"], body["data"]["details"]["subjects"])
        for body in receiver.get_bodies()
    ]


def store_acknowledgement(workspace, **options):
    with closing(connect_to_ledger(workspace.ledger)) as ledger:
        return acknowledge_alerts(ledger, **{"reason": "known", "author": "operator"} | options)


def read_alerts(workspace):
    with closing(connect_to_ledger(workspace.ledger)) as ledger:
        return list_alerts(ledger)


@on_both_databases
def test_alert_lists_missing_subjects_is_signed_and_is_resolved_by_a_correction(workspace, database, receiver):
    replay_nordic_example(
        workspace,
        receiver.format_policy_table(f'secret = "{SECRET}"\nheaders.Authorization = "Bearer token"'),
        final=True,
    )
    missing = "doc-138, doc-139, doc-140, doc-141, doc-142"
    batch = "receipts batch-0311"
    assert receiver.get_notifications() == [
        (FIRING, f"{batch}: Preliminary: 137 of 142 accepted, 5 unknown. Missing: {missing}."),
        (RESOLVED, f"{batch}: Corrected after stable: 141 of 142 accepted, 1 rejected."),
    ]
    fired, resolved = (Webhook(SECRET).verify(body, dict(headers)) for headers, body in receiver.requests)
    assert fired["timestamp"] == "2026-03-11T08:10:00Z"
    assert resolved["timestamp"] == "2026-03-11T08:33:00Z"
    assert fired["data"]["details"]["assessments"] == [workspace.get_assessment_fields("id")[0][0]]
    alert = fired["data"]["id"]
    assert [(headers["Idempotency-Key"], headers["Authorization"]) for headers, _ in receiver.requests] == [
        (f"{alert}-firing", "Bearer token"),
        (f"{alert}-resolved", "Bearer token"),
    ]
    headers, body = receiver.requests[0]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"137", b"142"), dict(headers))


@pytest.mark.long
def test_one_outage_of_5000_devices_is_one_alert_however_long_it_lasts(workspace, receiver):
    devices = [f"d{number:04}" for number in range(5_000)]
    write_roster_policy(workspace, receiver.format_policy_table(), devices)
    # Silent for three windows; then they upload what they had buffered.
    before, buffered, after = (
        make_readings(devices, (0, 30)),
        make_readings(devices, range(60, 240, 30), 250),
        (240, 270),
    )
    workspace.run_replay(
        [*before, *buffered, *make_readings(devices, after, 271)], until=format_time_offset(301), announce=True
    )
    listed_subjects = ", ".join(devices[:10])
    assert receiver.get_notifications() == [
        (
            FIRING,
            f"c: 5,000 scopes are incomplete at {format_time_offset(120)}, with 10,000 missing. "
            f"Missing: {listed_subjects} and 4,990 more.",
        ),
        (RESOLVED, "c: all 15,000 scopes are now complete."),
    ]


@pytest.mark.long(except_cases=[0])
@on_both_databases
@pytest.mark.parametrize("restart_seconds", [[], range(50, 300, 70)])
def test_each_failing_subject_has_its_own_alert_regardless_of_restarts(workspace, database, receiver, restart_seconds):
    write_roster_policy(workspace, receiver.format_policy_table(), ["dead", "flaky", "well"])
    # flaky is late in the second window, on time in the third, and loses a reading of the fourth.
    records = [
        *make_readings(["well"], range(0, 300, 30)),
        *make_readings(["flaky"], (0, 30, 60, 120, 150, 180, 240, 270)),
        *make_readings(["flaky"], [90], 130),
    ]
    for until in (*restart_seconds, 300):
        workspace.run_replay(records, until=format_time_offset(until), announce=True)
    assert get_alert_timeline(receiver) == [
        (60, FIRING, ["dead"]),
        (120, FIRING, ["flaky"]),
        (130, RESOLVED, ["flaky"]),
        (240, FIRING, ["flaky"]),
    ]
    assert [(alert["status"], alert["count"]) for alert in read_alerts(workspace)] == [
        *(("firing", 1), ("resolved", 1), ("firing", 5))
    ]


@on_both_databases
def test_each_webhook_filters_by_contract_and_condition(workspace, database, make_receiver):
    target, other, invalid_receiver = (make_receiver().start() for _ in range(3))
    tables = [
        target.format_policy_table('on = "below_target"', "target"),
        other.format_policy_table('contracts = "other"', "other"),
        invalid_receiver.format_policy_table(
            'on = "finding"\nfindings = "invalid"\ncontracts = "other"', "invalid_receiver"
        ),
    ]
    second = '[[contract]]\nid = "other"\nkind = "cadence"\nwindow = "1m"\nallowed_lateness = "0s"'
    write_roster_policy(workspace, "".join(tables), "ab", f"{CADENCE_RULES}target = 0.5\n{second}")
    broken = [make_event(f"x{second}", None, second) for second in (10, 200, 900)]
    broken += make_readings("a", (199, 899))  # a refused record does not move the clock
    workspace.run_replay(
        [*make_readings("a", [0]), *make_readings("b", [30], 70), *broken, make_event("a@0", "a", 1)],
        until=format_time_offset(901),
        announce=True,
    )
    assert get_alert_timeline(target)[:2] == [(60, FIRING, ["b"]), (70, RESOLVED, ["b"])]
    assert other.get_notifications() == []
    first, third = (f"invalid: events0.jsonl, row {row}: it has no subject (contract c)." for row in (3, 5))
    assert [
        (kind, text.replace(f"{workspace.directory}/", "")) for kind, text in invalid_receiver.get_notifications()
    ] == [
        (FIRING, first),
        (RESOLVED, "No further invalid finding for 5m, after 2."),
        (FIRING, third),
    ]


@on_both_databases
def test_lifecycle_alert_fires_only_for_an_overdue_subject(workspace, database, receiver):
    rules = 'kind = "lifecycle"\nstarts = "Ordered"\noutcomes.paid = "Paid"\nwithin = "40s"\nwindow = "1m"'
    workspace.write_policy(f'{rules}\nallowed_lateness = "1m"', receiver.format_policy_table())
    orders = {"patient": (50, 80), "slow": (61, 110)}
    records = [
        make_event(f"{type_} {name}", name, second, type=type_)
        for name, times in orders.items()
        for type_, second in zip(("Ordered", "Paid"), times, strict=True)
    ]
    workspace.run_replay(records, final=True, announce=True)
    assert workspace.get_assessment_fields("known_at", "verdict")[0] == (format_time_offset(60), "incomplete")
    assert get_alert_timeline(receiver) == [(101, FIRING, ["slow"]), (120, RESOLVED, ["slow"])]


def test_each_window_of_a_recurring_roster_is_an_alert_of_its_own(workspace, receiver):
    rules = 'kind = "population"\nwindow = "1m"\ndue = "10s"\nallowed_lateness = "1m"\nexpected = "roster.csv"'
    write_roster_policy(workspace, receiver.format_policy_table(), "ab", rules)
    workspace.run_replay(
        [*make_readings("a", [0]), *make_readings("b", [60])], until=format_time_offset(130), announce=True
    )
    assert get_alert_timeline(receiver) == [(70, FIRING, ["b"]), (130, FIRING, ["a"])]


def test_a_gap_in_a_sequence_is_an_alert_until_it_is_filled(workspace, receiver):
    workspace.write_policy('kind = "sequence"\nwindow = "1m"\nallowed_lateness = "1m"', receiver.format_policy_table())
    frames = [make_event(f"f{n}", "a", n, 70 if n == 2 else n, sequence=n) for n in (1, 2, 3)]
    workspace.run_replay(frames, until=format_time_offset(80), announce=True)
    assert get_alert_timeline(receiver) == [(60, FIRING, ["a"]), (70, RESOLVED, ["a"])]


@on_both_databases
def test_a_stale_flow_is_an_alert_until_it_is_fresh(workspace, database, receiver):
    freshness_rule = '[[freshness]]\nsource = "input"\ntype = "event"\nmax_age = "1m"\ntenants = ["x", "y"]'
    workspace.write_file(
        "policy.toml", f'[policy]\nid = "test"\nversion = 1\n{freshness_rule}\n{receiver.format_policy_table()}'
    )
    seconds_by_tenant = {"x": (0, 50, 100, 150), "y": (0, 140)}
    records = [
        make_event(f"{name}{second}", "a", second, tenant=name)
        for name in seconds_by_tenant
        for second in seconds_by_tenant[name]
    ]
    for until in (100, 160):
        workspace.run_replay(records, until=format_time_offset(until), announce=True)
    assert receiver.get_notifications() == [
        (FIRING, f"The flow input/event (tenant y) is stale: its newest event occurred at {format_time_offset(0)}."),
        (
            RESOLVED,
            f"The flow input/event (tenant y) is fresh again: its newest event occurred at {format_time_offset(140)}.",
        ),
    ]


def test_slack_payload_escapes_subject_names(workspace, make_receiver):
    slack = make_receiver().start()
    name = "<!channel> & co"
    write_roster_policy(workspace, slack.format_policy_table('format = "slack"', "slack"), [name])
    workspace.run_replay(
        [*make_readings([name], [0]), *make_readings([name], [30], 70)], until=format_time_offset(80), announce=True
    )
    (alert,) = read_alerts(workspace)
    scope, origin = f"c &lt;!channel&gt; &amp; co from {format_time_offset(0)}", f"(test v1, alert {alert['id']})"
    assert [body["text"] for body in slack.get_bodies()] == [
        f"[Firing] {scope}: Preliminary: 1 of 2 slots filled, 1 unknown. {origin}",
        f"[Resolved] {scope}: Corrected with late data: 2 of 2 slots filled. {origin}",
    ]


def test_suppressed_ticks_fire_no_alert_even_in_a_later_run(workspace, receiver):
    replay_nordic_example(workspace, receiver.format_policy_table(), until="2026-03-11T08:00:00Z")
    replay_nordic_example(workspace, receiver.format_policy_table(), until="2026-03-11T08:20:00Z", announce=False)
    replay_nordic_example(workspace, receiver.format_policy_table(), final=True)
    assert len(workspace.get_assessment_fields("id")) == 5
    assert receiver.get_notifications() == []
    assert read_alerts(workspace) == []


def test_a_correction_in_suppressed_ticks_resolves_its_alert(workspace, receiver):
    replay_nordic_example(workspace, receiver.format_policy_table(), until="2026-03-11T08:20:00Z")
    replay_nordic_example(workspace, receiver.format_policy_table(), until="2026-03-11T08:40:00Z", announce=False)
    assert [kind for kind, _ in receiver.get_notifications()] == [FIRING]
    replay_nordic_example(workspace, receiver.format_policy_table(), until="2026-03-11T08:40:00Z")
    assert [kind for kind, _ in receiver.get_notifications()] == [FIRING, RESOLVED]


@pytest.mark.long
def test_worker_suppresses_the_rest_of_an_interrupted_replay(workspace, receiver):
    started_at = int(time.time()) - 60
    subjects = [f"d{second}" for second in range(0, 40, 2)]
    rules = 'kind = "cadence"\nwindow = "2s"\nevery = "1s"\nallowed_lateness = "0s"\nforget_after = "2s"'
    workspace.write_policy(rules, receiver.format_policy_table())
    path = workspace.write_file(
        "app.jsonl", [{"subject": name, "occurredAt": format_epoch(started_at + int(name[1:]))} for name in subjects]
    )

    def interrupt_replay(phase, done, total):
        if phase == "assessing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Replay(
            load_policy(workspace.policy), [path], ledger=workspace.ledger, step_bytes=1, progress=interrupt_replay
        ).run()
    assert len(workspace.get_assessment_fields("id")) < len(subjects)
    with WorkerProcess(workspace, path) as worker:
        with path.open("a") as file:
            file.write(json.dumps({"subject": "live", "occurredAt": format_epoch(time.time() // 2 * 2 + 2)}) + "\n")
        wait_until(receiver.get_notifications)
        assert worker.stop()[0] == 0
    assert set(workspace.get_assessment_fields("group", "verdict")) >= {(name, "incomplete") for name in subjects}
    assert [subjects for _, _, subjects in get_alert_timeline(receiver)] == [["live"]]


@on_both_databases
def test_unavailable_receiver_blocks_no_other_and_gets_its_backlog_later(
    workspace, database, make_receiver, short_timeouts
):
    unavailable, available = make_receiver(), make_receiver().start()
    tables = unavailable.format_policy_table(id_="dead") + available.format_policy_table()
    with pytest.raises(CoverageError, match="webhook dead: The receiver does not answer: Connection refused"):
        replay_nordic_example(workspace, tables, final=True)
    unavailable.start()
    replay_nordic_example(workspace, tables, final=True)
    assert [kind for kind, _ in available.get_notifications()] == [FIRING, RESOLVED]
    assert unavailable.get_bodies() == available.get_bodies()


def test_retries_send_the_same_body_and_a_redirect_is_retried(workspace, make_receiver, short_timeouts):
    statuses = iter([500, 302, 429])
    receiver = make_receiver(lambda body: next(statuses, 200)).start()
    replay_nordic_example(workspace, receiver.format_policy_table(), final=True)
    assert len(receiver.attempts) == 5
    assert len(set(receiver.attempts[:4])) == 1, "a retry changed the body"
    assert len(receiver.requests) == 2


def test_rejected_body_blocks_only_its_own_alert(workspace, make_receiver, short_timeouts):
    receiver = make_receiver(lambda body: 400 if body["data"]["details"]["subjects"] == ["a"] else 200).start()
    write_roster_policy(workspace, receiver.format_policy_table(), "ab")
    with pytest.raises(CoverageError, match="HTTP 400"):
        workspace.run_replay(make_readings("b", (0, 30, 60)), until=format_time_offset(120), announce=True)
    assert get_alert_timeline(receiver) == [(120, FIRING, ["b"])]


@on_both_databases
def test_an_acknowledgement_silences_reminders_but_not_the_resolution(workspace, database, receiver):
    table = receiver.format_policy_table('repeat = "1ms"')
    for _ in range(2):
        replay_nordic_example(workspace, table, until="2026-03-11T08:20:00Z")
    assert list(dict(receiver.get_notifications())) == [FIRING, "alert.reminder"]
    store_acknowledgement(workspace, alert=read_alerts(workspace)[0]["id"])
    receiver.requests.clear()
    replay_nordic_example(workspace, table, until="2026-03-11T08:32:00Z")
    assert receiver.get_notifications() == []
    assert read_alerts(workspace)[0]["acknowledgement"]["author"] == "operator"
    replay_nordic_example(workspace, table, final=True)
    assert [kind for kind, _ in receiver.get_notifications()] == [RESOLVED]


def test_alerts_that_still_fire_are_sent_when_a_contract_silence_ends(workspace, receiver):
    write_roster_policy(workspace, receiver.format_policy_table(), "ab")
    records = [*make_readings("a", range(0, 120, 30), 70), *make_readings("b", (0, 30))]
    workspace.run_replay(records, until=format_time_offset(40), announce=True)
    store_acknowledgement(workspace, contract="c", until=get_wall_clock() + 10**9)
    workspace.run_replay(records, until=format_time_offset(120), announce=True)
    assert receiver.get_notifications() == []
    assert [alert["status"] for alert in read_alerts(workspace)] == ["firing", "resolved"]
    store_acknowledgement(workspace, contract="c", until=get_wall_clock())
    workspace.run_replay(records, until=format_time_offset(120), announce=True)
    assert get_alert_timeline(receiver) == [(120, FIRING, ["b"])]


@pytest.mark.long(except_cases=[0, 2, 3, 4])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alert": "0123"}, 'no alert "0123"'),
        ({"contract": "recipts", "until": 1}, 'Did you mean "receipts"'),
        ({"contract": "receipts"}, "until when"),
        ({}, "either one alert or one contract"),
        ({"alert": "0123", "reason": " "}, "needs its reason"),
    ],
)
def test_invalid_acknowledgement_raises_usage_error(workspace, options, message):
    replay_nordic_example(workspace, "", until="2026-03-11T07:31:00Z", announce=False)
    with pytest.raises(UsageError, match=message):
        store_acknowledgement(workspace, **options)


@pytest.mark.long
def test_worker_reports_an_unavailable_receiver_without_leaking_secrets(workspace, make_receiver, monkeypatch):
    unavailable = make_receiver()
    monkeypatch.setenv("TOKEN", "from-the-environment")
    table = unavailable.format_policy_table('secret = "InTheFileInBase64000"\nheaders.X-Key = "${TOKEN}"').replace(
        "/hook", "/${TOKEN}"
    )
    write_roster_policy(workspace, table, "a", CADENCE_RULES.replace('"1m"', '"1s"').replace('"30s"', '"1s"'))
    with WorkerProcess(
        workspace, workspace.write_file("app.jsonl", ""), "--from", format_epoch(int(time.time()) - 5)
    ) as worker:
        problems = wait_until(lambda: get_workers(workspace) and get_workers(workspace)[0]["problems"])
        wait_for_clock(workspace, time.time() - 1)
        exit_status, events = worker.stop()
    assert problems == ["webhook ops: The receiver does not answer: Connection refused."]
    assert exit_status == 0
    assert events.count("outlet_unavailable") == 1
    written = worker.log.read_bytes() + b"".join(path.read_bytes() for path in workspace.directory.glob("ledger.db*"))
    assert [secret for secret in (b"from-the-environment", b"InTheFileInBase64000") if secret in written] == []


WEBHOOK_TABLE = '[[webhook]]\nid = "w"\nurl = "http://127.0.0.1/s3cr"\n'


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("", "has no destination"),
        (WEBHOOK_TABLE.replace("[[webhook]]", "[webhook]"), "with double brackets"),
        (WEBHOOK_TABLE * 2, 'two webhooks have the id "w"'),
        (WEBHOOK_TABLE + 'contracts = "recipts"', 'Did you mean "receipts"'),
        (WEBHOOK_TABLE + 'on = "incomplet"', 'Did you mean "incomplete"'),
        (WEBHOOK_TABLE + 'on = "below_target"', "needs a contract with a `target`"),
        (WEBHOOK_TABLE + 'findings = "invalid"', "has no effect"),
        (WEBHOOK_TABLE + 'headers = "s3cr"', "should be a table"),
        (WEBHOOK_TABLE + 'headers.Key = "s3cr\\ns3cr"', 'the header "Key" holds a character'),
        (WEBHOOK_TABLE + 'secret = ["s3cr"]', "should be a text"),
        (WEBHOOK_TABLE + 'secret = "whsec_s3cr!!a"', "base64"),
        (WEBHOOK_TABLE + 'secret = "s3cr-s3cr"', "secret must be base64"),
        (WEBHOOK_TABLE + 'format = "alertmanager"', "must end in /api/v2/alerts"),
        (WEBHOOK_TABLE + 'secret = "${NOT_SET}"', "environment variable NOT_SET"),
        (WEBHOOK_TABLE.replace("http:", "file:"), "should be http:// or https://"),
        (WEBHOOK_TABLE.replace("//", "//me:s3cr@"), "A password goes in `headers`"),
        ('[output]\nassessments = "a"', r"needs \[kafka\]"),
        ('[output]\nassessments = "a"\nfindings = "a"\n[kafka]\nbootstrap.servers = "x"', "a topic of its own"),
        ('[output]\nqapu = "a"', 'format = "qapu"'),
    ],
)
def test_invalid_settings_are_rejected_before_any_write_without_leaking_secrets(workspace, tables, message):
    with pytest.raises(UsageError, match=message) as error:
        replay_nordic_example(workspace, tables)
    assert "s3cr" not in str(error.value), "the message quotes a secret"
    assert not workspace.ledger.exists()
