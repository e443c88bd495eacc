"""The exceptions that are reported to the user, each with its exit status."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CoverageError(Exception):
    """The base class of errors reported to the user: the run failed, and its committed steps remain in the ledger."""

    exit_status = 3


class UsageError(CoverageError):
    """The arguments, the policy or the input as a whole are invalid. Nothing was written."""

    exit_status = 2


class NotFoundError(UsageError):
    """The requested history, contract or other object is not in the ledger."""


class HistoryBusyError(UsageError):
    """Another process is writing the history."""


@contextmanager
def translate_disk_full(location: object, hint: str = "") -> Iterator[None]:
    """Raise a disk-full `OSError` as a `CoverageError` that names `location` and ends with `hint`."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise CoverageError(f"Cannot write to {location}: {error.strerror}.{hint}") from None


def suggest_closest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the element of `known` most similar to `word`; "" if none is similar."""
    names_by_lowercase = {name.lower(): name for name in known}
    closest = get_close_matches(word.lower(), names_by_lowercase, n=1)
    return f' Did you mean "{names_by_lowercase[closest[0]]}"?' if closest else ""
