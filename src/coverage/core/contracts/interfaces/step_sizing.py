"""The interface with which the sources size steps and check input gaps. All times are in microseconds."""

from .context import ContractContext

_CONTRACTS_PER_BUDGET = 4


class StepSizeHints(ContractContext):
    """Estimates how many scopes a contract opens as the clock advances, so that a source can limit a step's size."""

    def get_max_step_span(self, subject_count: int) -> int | None:
        """Return the longest span that one step may cover with `subject_count` active subjects; None for no limit."""
        return None

    def get_windows_per_step(self, max_rows: int, rows_per_window: int) -> int:
        """Return how many windows fit in `max_rows`, at least 1. A policy with many contracts divides `max_rows`."""
        share_count = 1 + len(self.policy.contracts) // _CONTRACTS_PER_BUDGET
        return max(1, max_rows // (rows_per_window * share_count))

    def get_last_window_boundary(self, tick: int) -> int:
        """Return the latest window boundary at or before `tick`; by default `tick` itself.

        Few scopes are open at a boundary, so a step that ends there costs less.
        """
        return tick

    def get_expected_duration(self, gap_start: int, gap_end: int) -> int:
        """Return the most microseconds between `gap_start` and `gap_end` in which a subject is expected to send events.

        The default is 0, for a contract that expects nothing as time passes.
        """
        return 0
