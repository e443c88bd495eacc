"""Decides which files each input of a policy reads."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..file_access import is_ledger_file
from ..policy import Policy


def group_files_by_input(policy: Policy, arguments: Sequence[str]) -> dict[str, list[Path]]:
    """Return the file paths to read, by input name. Raises `UsageError` if there are no files and no topics.

    Each of `arguments` is `INPUT=PATH`, or a path, which goes to the inputs whose `files` patterns match it, or else to
    all inputs. If `arguments` is empty, the `files` patterns of `policy` are expanded.
    """
    files: dict[str, list[Path]] = {name: [] for name in policy.named_inputs}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if name in files and path:
            files[name].append(Path(path))
            continue
        for name in _find_matching_inputs(policy, Path(argument)) or files:
            files[name].append(Path(argument))
    for name, input_ in () if arguments else policy.named_inputs.items():
        for pattern in () if input_.topics else input_.files or ():
            files[name] += _expand_pattern(policy, pattern)
    if not any(files.values()) and not policy.has_topics:
        raise UsageError(
            "There is nothing to read. Name the files after the policy, or set `files` or `topics` in its input."
        )
    return files


def _find_matching_inputs(policy: Policy, path: Path) -> set[str]:
    """Return the names of the inputs with a `files` pattern that matches the full `path`, or else its file name."""
    patterns = [
        (name, policy.resolve_path(pattern).resolve())
        for name, input_ in policy.named_inputs.items()
        for pattern in input_.files or ()
    ]
    by_path = {name for name, pattern in patterns if path.resolve().match(str(pattern))}
    return by_path or {name for name, pattern in patterns if path.match(pattern.name)}


def _expand_pattern(policy: Policy, pattern: str) -> list[Path]:
    """Return the sorted non-ledger files that match the glob `pattern`, relative to the policy's directory.

    If none matches, return the pattern as the only path, so that opening it reports the missing file.
    """
    matches = sorted(glob.glob(pattern, root_dir=policy.resolve_path("."), recursive=True))  # noqa: PTH207 (may be absolute)
    paths = [path for path in map(policy.resolve_path, matches) if not is_ledger_file(path)]
    return paths or [policy.resolve_path(pattern)]
