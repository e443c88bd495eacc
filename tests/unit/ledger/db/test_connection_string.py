"""Connection strings: both of libpq's forms are accepted, and no part of a password is ever shown."""

import socket
import sys
import traceback

import pytest

from coverage_engine import CoverageError, Ledger, UsageError
from coverage_engine.cli.app import run_cli
from coverage_engine.ledger.db.connect import connect_to_ledger
from coverage_engine.ledger.db.connection_string import is_connection_string, parse_connection_string

# Each password contains Xq1 or Zk2. ADDRESS and PORT are a loopback port that refuses connections.
WELL_FORMED = [
    "postgresql://me:Xq1%2FZk2@ADDRESS/db",
    "postgresql://ADDRESS/db?password=Xq1@Zk2",
    "postgresql://me:Xq1?#Zk2@ADDRESS/db?schema=s",
    "host=127.0.0.1 port=PORT password='Xq1 schema=Zk2'",
    " password = Xq1/Zk2 host=127.0.0.1 port=PORT",
]
MALFORMED = [
    "postgresql://me:Xq1/Zk2@ADDRESS/db",
    "postgresql://me:12/Zk2@ADDRESS/db",
    "postgresql://me:Xq1@Zk2@ADDRESS/db",
    "postgresql://me:Xq1@Zk2/x@ADDRESS/db",
    "postgresql://me:Xq1/a?Zk2@ADDRESS/db",
    "postgresql://me:Xq1%Zk2@ADDRESS/db",
    "postgresql://me:Xq1%ffZk2@ADDRESS/db",
    "postgresql://me:Xq1\udcffZk2@ADDRESS/db",
    "postgresql://me:Xq1/db",
    "postgresql://ADDRESS?password=Xq1@Zk2",
    "postgresql://ADDRESS/db?password=Xq1&Zk2",
    "postgresql://ADDRESS/db&password=Xq1",
    "postgresql://me:Xq1@[::1/db",
    "postgresql:/me:Xq1@ADDRESS/db",
    "postgresql+psycopg://me:Xq1@ADDRESS/db",
    "jdbc:postgresql://ADDRESS/db?password=Xq1",
    " postgresql://me:Xq1@ADDRESS/db",
    "me:Xq1@ADDRESS",
    "host=127.0.0.1 port=PORT password=Xq1 Zk2",
    "host=127.0.0.1 port=PORT password='Xq1",
    "host=127.0.0.1 port=PORT dbname= password=Xq1",
    "host=127.0.0.1 port=PORT schema= password=Xq1",
    "host=127.0.0.1;password=Xq1",
    "Host=127.0.0.1;Password=Xq1",
    "hots=127.0.0.1 password=Xq1",
    "port=PORT dbname=postgresql://me:Xq1@ADDRESS/db",
]


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.mark.parametrize("template", WELL_FORMED + MALFORMED, ids=ascii)
def test_connection_error_does_not_leak_password(template, closed_port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = template.replace("ADDRESS", "127.0.0.1:PORT").replace("PORT", str(closed_port))
    with pytest.raises(CoverageError) as raised:
        connect_to_ledger(location, create=True)
    error_text = "".join(traceback.format_exception(raised.value))
    assert "Xq1" not in error_text
    assert "Zk2" not in error_text
    assert isinstance(raised.value, UsageError) == (template in MALFORMED), error_text
    assert list(tmp_path.iterdir()) == [], "the location was treated as a SQLite path"


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://me:a%2Fb%20c@db.example:5433/name?schema=My%20Schema&sslmode=require",
        "postgres://db.example:5433/name?user=me&password=a/b%20c&sslmode=require&schema=My%20Schema",
        "schema = 'My Schema' host=db.example port=5433 dbname=name user=me password='a/b c' sslmode=require",
    ],
)
def test_url_and_keyword_forms_parse_to_same_settings(location):
    settings = parse_connection_string(location)
    expected = {"host": "db.example", "port": "5433", "dbname": "name", "user": "me", "sslmode": "require"}
    assert settings.parameters == expected | {"password": "a/b c"}
    assert settings.display_name == "postgresql://db.example:5433/name?schema=My Schema"
    assert "a/b c" not in repr(settings)


@pytest.mark.parametrize(
    "path", ["a.db", "day=2026-03-11/a.db", "./host=a.db", "08:00.db", "me@home/a.db", "postgres.db"]
)
def test_file_path_is_not_classified_as_connection_string(path):
    assert not is_connection_string(path)


def test_missing_ledger_error_includes_path(tmp_path):
    with pytest.raises(UsageError, match=f"There is no ledger at {tmp_path}/a.db"):
        Ledger(tmp_path / "a.db")


@pytest.mark.parametrize(
    "arguments",
    [
        ["status", "--ledger", "host=127.0.0.1", "password=Xq1"],
        ["status", "postgresql://me:Xq1@127.0.0.1/db"],
        ["replay", "host=127.0.0.1 password=Xq1"],
    ],
)
def test_cli_does_not_echo_misplaced_connection_string(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["coverage-engine", *arguments])
    with pytest.raises(SystemExit) as raised:
        run_cli()
    message = capsys.readouterr().err
    assert raised.value.code == 2
    assert "Give it after --ledger" in message
    assert "Xq1" not in message
