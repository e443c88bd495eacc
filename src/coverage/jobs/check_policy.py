"""The checks of a policy that need its SQL expressions, its population files or the ledger."""

from contextlib import closing

from ..core.contracts import build_contracts
from ..formats.decoder import Decoder
from ..ledger.db.connect import LedgerLocation, connect_to_ledger
from ..ledger.history import find_history
from ..policy import Policy
from ..sources.population_watcher import PopulationWatcher


def check_policy(policy: Policy, ledger: LedgerLocation | None = None) -> dict[str, int]:
    """Raises `UsageError` for bad SQL, a bad population file, or rules that differ from the history's in `ledger`.

    Returns the row count of each population file, by contract id.
    """
    for name in policy.named_inputs:
        Decoder(policy, name)
    if ledger is not None:
        with closing(connect_to_ledger(ledger)) as database:
            find_history(database, policy)
    populations = PopulationWatcher(build_contracts(policy), None).take_amendments()
    return {contract_id: population.height for contract_id, population in populations.items()}
