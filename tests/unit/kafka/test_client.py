"""What the reader asks the broker."""

from concurrent.futures import Future

from coverage_engine.kafka import client as broker
from coverage_engine.timestamps import SECOND


def test_reader_delay_is_not_counted_as_broker_latency(monkeypatch):
    now, answer = [100 * SECOND], Future()
    monkeypatch.setattr(broker, "get_wall_clock", lambda: now[0])
    probe = broker.EndOffsetRequest(now[0], {"partition": answer}, {})
    assert not probe.is_done()
    now[0] += SECOND
    answer.set_result(None)
    now[0] += 60 * SECOND
    assert probe.is_done()
    assert probe.latency == SECOND
