"""The tables, the views, the frames and the API model all have the columns of the specification."""

from coverage_engine import Ledger, Selection
from coverage_engine.assessment.columns import PUBLIC_COLUMNS, STORED_COLUMNS
from coverage_engine.web.schemas import Tally
from tests.helpers.api_client import replay_nordic
from tests.helpers.format1 import restore_fixture

PUBLIC_NAMES = [column.name for column in PUBLIC_COLUMNS]


def list_sqlite_columns(ledger, table):
    return [name for (name,) in ledger.database.fetch_all("SELECT name FROM pragma_table_info(?)", (table,))]


def test_migration_adds_every_stored_column(workspace):
    restore_fixture(workspace, "sequence")
    with Ledger(workspace.ledger) as ledger:
        for table in ("revisions", "open_tallies"):
            assert set(list_sqlite_columns(ledger, table)) - {"row"} == {column.name for column in STORED_COLUMNS}


def test_views_and_frames_have_the_public_columns_in_order(workspace):
    with Ledger(replay_nordic(workspace).ledger) as ledger:
        assert list_sqlite_columns(ledger, "open_scopes") == PUBLIC_NAMES
        assert ledger.open_scopes(Selection(as_of="2026-03-11 09:09")).columns == PUBLIC_NAMES
        assert ledger.assessments().columns == ["id", "supersedes", "superseded_by", *PUBLIC_NAMES]


def test_api_model_has_the_public_columns():
    assert set(Tally.model_fields) == {"scope", *PUBLIC_NAMES}
