"""Builds the commented TOML tables of a proposed policy."""

import re
import textwrap
from typing import Any

import tomlkit
from tomlkit.items import Comment, Item, Key

from ..timestamps import format_duration

_MAX_COMMENT_CHARS = 110
_MAX_SLUG_CHARS = 60


class CommentedTable:
    """A TOML table that records which of its keys have a GUESS or a DECLARE comment."""

    def __init__(self) -> None:
        self.table = tomlkit.table(is_super_table=False)
        self.inferred_keys: list[str] = []
        self.placeholder_keys: list[str] = []

    def add_setting(self, key: str | Key, value: Any) -> None:
        """Add the line `key = value`, without a comment."""
        self.table.add(key, _convert_to_inline_item(value))

    def add_inferred_setting(self, key: str, value: Any, reason: str) -> None:
        """Add a setting that was inferred from the sample, under a GUESS comment with `reason`."""
        self.add_comment(f"GUESS: {reason}")
        self.inferred_keys.append(key)
        self.add_setting(key, value)

    def add_inferred_duration(self, key: str, duration: int, reason: str) -> None:
        """Add `key` with the formatted `duration` (microseconds), under a GUESS comment with `reason`."""
        self.add_inferred_setting(key, format_duration(duration), reason)

    def add_placeholder(self, key: str | Key, value: Any, description: str, is_active: bool = False) -> None:
        """Add a setting that the user must supply, with an example `value`, under a DECLARE `description` comment.

        The setting is commented out unless `is_active` is true, which is for keys that the policy requires.
        """
        self.add_comment(f"DECLARE: {description}")
        self.placeholder_keys.append(key if isinstance(key, str) else key.as_string())
        if is_active:
            self.add_setting(key, value)
        else:
            self.add_disabled_setting(key, value)

    def add_disabled_setting(self, key: str | Key, value: Any) -> None:
        """Add the line `# key = value`."""
        line = tomlkit.document().add(key, _convert_to_inline_item(value)).as_string()
        self.table.add(tomlkit.comment(line.strip()))

    def add_comment(self, text: str) -> None:
        self.table.add(create_wrapped_comment(text))


def create_wrapped_comment(text: str) -> Comment:
    """Return `text` as wrapped comment lines, with each unprintable character replaced by a space."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return tomlkit.comment(textwrap.fill(printable, _MAX_COMMENT_CHARS, break_on_hyphens=False))


def _convert_to_inline_item(value: Any) -> Item:
    """Return `value` as a TOML item that takes one line."""
    if not isinstance(value, dict):
        return tomlkit.item(value)  # type: ignore[no-any-return]
    inline_table = tomlkit.inline_table()
    inline_table.update(value)
    return inline_table


def slugify_name(text: str, default: str) -> str:
    """Return `text` reduced to a valid policy id, or `default` if nothing remains."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:_MAX_SLUG_CHARS] or default
