"""Orders against settlements on two topics of a real broker, through the worker."""

import csv
import json
import time

import pytest

from scripts import services
from tests.helpers.services import KafkaTopic, WorkerProcess, create_database, format_epoch, wait_for_clock
from tests.helpers.workspace import CONFIG
from tests.integration.test_job_examples import EXPECTED_ORDER_FINDINGS, check_transcript, list_finding_subjects

pytestmark = pytest.mark.services


def create_order_topics(workspace, **replacements):
    """Return new topics for orders and settlements, and write the example policy for them with `replacements`."""
    orders, settlements = KafkaTopic(2), KafkaTopic(2)
    replacements |= {'"orders"\nfields': f'"{orders.name}"\nfields', '"settlements"\n': f'"{settlements.name}"\n'}
    policy = (CONFIG / "orders/topics.toml").read_text().replace("${KAFKA_BOOTSTRAP_SERVERS}", services.BROKERS)
    for old, new in replacements.items():
        policy = policy.replace(old, new)
    workspace.write_file("policy.toml", policy)
    return orders, settlements


def test_orders_example_from_two_topics_matches_transcript(workspace):
    orders, settlements = create_order_topics(workspace)
    orders.send_records(csv.DictReader((CONFIG / "orders/orders.csv").read_text().splitlines()))
    for index, line in enumerate((CONFIG / "orders/settlements.jsonl").read_text().splitlines()):
        settlements.send_records([json.loads(line)], partition=index % 2)
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time())
    check_transcript(workspace, "orders")
    assert list_finding_subjects(workspace) == EXPECTED_ORDER_FINDINGS


def test_partial_payment_becomes_overdue_by_wall_clock_after_restart(workspace):
    workspace.ledger = create_database()
    orders, settlements = create_order_topics(workspace, **{"24h": "8s"})

    def make_payment(id_, order, amount):
        payment = {"order": order, "amount": amount}
        return {"id": id_, "type": "PaymentSettled", "payment": payment, "occurredAt": format_epoch(placed_at)}

    placed_at = int(time.time())
    settlements.send_records([make_payment("1", "whole", 60), make_payment("2", "part", 60)])
    orders.send_records(
        {"order": name, "total": 100, "placed_at": format_epoch(placed_at)} for name in ("whole", "part")
    )
    settlements.send_records([make_payment("3", "whole", 40)], partition=1)
    with WorkerProcess(workspace):
        wait_for_clock(workspace, time.time() + 1)
    with WorkerProcess(workspace):
        wait_for_clock(workspace, placed_at + 9)
    assert list_finding_subjects(workspace) == [("overdue", format_epoch(placed_at + 8), "part")]
    assert [row["subject"] for row in workspace.query_ledger("missing")] == ["part"]
