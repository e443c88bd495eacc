"""The `alerts` and `ack` commands."""

from contextlib import closing
from typing import Annotated

import typer

from ...clock import get_wall_clock
from ...ledger.acknowledgements import acknowledge_alerts
from ...ledger.db.connect import DEFAULT_LEDGER, connect_to_ledger
from ...query.alerts import list_alerts
from ...query.history_selection import select_histories
from ..json_output import print_json
from ..options import (
    AuthorOption,
    JsonOption,
    LedgerOption,
    PolicyOption,
    ReasonOption,
    parse_duration_option,
    resolve_author,
)
from ..rendering import MAX_TABLE_ROWS, print_line, print_table


def show_alerts(
    ledger: LedgerOption = DEFAULT_LEDGER,
    policy: PolicyOption = None,
    include_resolved: Annotated[bool, typer.Option("--all", help="Also list resolved alerts.")] = False,
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="List at most N alerts, the newest.")
    ] = MAX_TABLE_ROWS,
    as_json: JsonOption = False,
) -> None:
    """List the alerts that are firing."""
    with closing(connect_to_ledger(ledger)) as database:
        if policy is not None:
            select_histories(database, policy, None)  # raises if there is no such policy
        alerts = list_alerts(database, policy, firing=not include_resolved, limit=limit)
    if as_json:
        print_json(alerts)
    elif not alerts:
        state = "has fired" if include_resolved else "is firing"
        print_line(f"No alert {state}. Only a policy with a [[webhook]] raises any.")
    else:
        rows = [
            (
                *(alert[name] for name in ("id", "status", "fired_at", "policy_id")),
                alert["acknowledgement"] and alert["acknowledgement"]["author"],
                alert["summary"],
            )
            for alert in alerts
        ]
        print_table(["alert", "status", "fired", "policy", "acknowledged by", "summary"], rows)


def submit_acknowledgement(
    reason: ReasonOption,
    alert: Annotated[str | None, typer.Argument(metavar="[ALERT]", help="Its id, from `alerts`.")] = None,
    contract: Annotated[
        str | None, typer.Option("--contract", metavar="ID", help="All of this contract's alerts. Needs --for.")
    ] = None,
    duration_text: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 2h. 0 ends an acknowledgement.")
    ] = None,
    author: AuthorOption = None,
    ledger: LedgerOption = DEFAULT_LEDGER,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Acknowledge an alert, or all alerts of a contract.

    This silences their notifications, and changes no assessment.
    """
    duration = None if duration_text is None else parse_duration_option(duration_text, "--for")
    until = None if duration is None else get_wall_clock() + duration
    with closing(connect_to_ledger(ledger)) as database:
        acknowledgement = acknowledge_alerts(
            database,
            reason=reason,
            author=resolve_author(author),
            alert=alert,
            contract=contract,
            policy_id=policy,
            until=until,
        ).to_dict()
    target_name = f"alert {alert}" if alert else f'the alerts of "{contract}"'
    if as_json:
        print_json(acknowledgement)
    elif duration == 0:
        print_line(f"No longer silenced: {target_name}.")
    else:
        expiry = f" until {acknowledgement['until'][:19]}Z" if duration else ""
        print_line(f"Silenced {target_name}{expiry}. No assessment has changed.")
