"""Reads population files, and finds their amendments against what a history knows of them."""

import time
from collections.abc import Mapping

import polars as pl

from ..clock import get_wall_clock
from ..core.contracts.interfaces import InputValidator
from ..core.contracts.roster_amendments import amend_roster, matches_file_rows
from ..core.entries import NAMESPACE_COLUMNS
from ..errors import UsageError
from ..formats.population_file import read_population
from ..ledger.state_backend import LedgerStateBackend
from ..logging_config import log_event, log_warning
from ..timestamps import MAX_TIMESTAMP

_DEBOUNCE_SECONDS = 1.0  # a file that changed more recently may be half written


class PopulationWatcher:
    """Loads each contract's population file, reloads it when it changes, and queues the changes as amendments."""

    def __init__(self, contracts: Mapping[str, InputValidator], backend: LedgerStateBackend | None) -> None:
        self._contracts = {name: contract for name, contract in contracts.items() if contract.rules.expected}
        self._files = {name: source.file for name, contract in contracts.items() if (source := contract.rules.expected)}
        self._amendments: dict[str, pl.DataFrame] = {}
        self._loaded_versions = {name: self._get_file_version(name) for name in self._contracts}
        self._seen_versions, self._checked_at = dict(self._loaded_versions), time.monotonic()
        self.problems: dict[str, str] = {}
        # An edit that was made while no run watched applies from the first timestamp that the history has not seen.
        amended_at = backend.get_opened_until() + 1 if backend else MAX_TIMESTAMP
        for name, contract in self._contracts.items():
            known = backend.get_population(name, MAX_TIMESTAMP) if backend else None
            contract.population = known[1] if known else None
            self._load_file(name, amended_at)

    @property
    def has_amendments(self) -> bool:
        return bool(self._amendments)

    def take_amendments(self) -> dict[str, pl.DataFrame]:
        """Return and clear the new populations that are not stored yet, by contract id."""
        taken, self._amendments = self._amendments, {}
        return taken

    def _get_file_version(self, name: str) -> tuple[int, ...] | None:
        """Return (inode, size, mtime in ns) of the population file of the contract `name`; None if `stat` fails."""
        try:
            status = self._contracts[name].policy.resolve_path(self._files[name]).stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _load_file(self, name: str, amended_at: int) -> None:
        """Read the file of the contract `name`. A change of a roster applies from `amended_at` (microseconds)."""
        contract = self._contracts[name]
        known, population = contract.population, read_population(contract)
        if known is not None and (names := set(NAMESPACE_COLUMNS) & (set(known.columns) ^ set(population.columns))):
            raise UsageError(
                f"{self._files[name]} has gained or lost its {min(names)}s, which changes what a scope is. "
                "Raise the policy's `version`."
            )
        if known is None or not matches_file_rows(known, population):
            if known is not None and contract.has_roster:
                population = amend_roster(known, population, amended_at)
            contract.population = self._amendments[name] = population

    def reload_changed_files(self) -> None:
        """Reload the population files that changed and have since been stable for the debounce interval.

        An invalid file is reported in `problems`, and its previous content stays in effect.
        """
        if time.monotonic() < self._checked_at + _DEBOUNCE_SECONDS:
            return
        before, self._checked_at = self._seen_versions, time.monotonic()
        self._seen_versions = {name: self._get_file_version(name) for name in self._contracts}
        for name, version in self._seen_versions.items():
            if version == before[name] != self._loaded_versions[name]:
                self._loaded_versions[name] = version
                try:
                    self._load_file(name, get_wall_clock())
                    self.problems.pop(name, None)
                    log_event("population_read", contract=name)
                except UsageError as error:
                    self.problems[name] = str(error)
                    log_warning("population_refused", contract=name, cause=str(error))
