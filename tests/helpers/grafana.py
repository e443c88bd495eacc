"""Runs the queries of the shipped Grafana dashboard on a PostgreSQL ledger."""

import json
import re
from contextlib import closing

from coverage_engine.ledger.db.connect import connect_to_ledger
from tests.helpers.workspace import CONFIG, format_time_offset


def run_grafana_queries(workspace, policy, contract):
    """Returns the rows of each variable and panel, by name, for the first hour."""
    dashboard = json.loads((CONFIG / "monitoring" / "grafana.json").read_text())
    queries = {variable["name"]: variable["query"] for variable in dashboard["templating"]["list"][1:]}
    queries |= {panel["title"]: panel["targets"][0]["rawSql"] for panel in dashboard["panels"]}
    macros = {
        r"\$\{policy:sqlstring\}": f"'{policy}'",
        r"\$\{contract:sqlstring\}": f"'{contract}'",
        r"\$__timeFilter\((\w+)\)": rf"\1 BETWEEN '{format_time_offset(0)}' AND '{format_time_offset(3600)}'",
        r"\$__timeGroupAlias\((\w+), \$__interval\)": r'floor(extract(epoch from \1) / 60) * 60 AS "time"',
    }
    for macro, sql in macros.items():
        queries = {title: re.sub(macro, sql, query) for title, query in queries.items()}
    with closing(connect_to_ledger(workspace.ledger)) as database:
        return {title: database.fetch_all(query) for title, query in queries.items()}
