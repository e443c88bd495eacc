"""The canonical form of subjects and groups: without surrounding white space, and in Unicode's NFC."""

import polars as pl


def build_name_normalization(names: pl.Expr) -> pl.Expr:
    """Return an expression that strips surrounding white space from `names` and normalizes them to Unicode NFC."""
    return names.str.strip_chars().str.normalize("NFC")


def normalize_names(names: pl.Series) -> pl.Series:
    """Return `names` stripped of surrounding white space and in Unicode NFC. Skips the copy for trimmed ASCII."""
    if not names.str.contains(r"[^ -~]|^ | $").any():
        return names
    return names.to_frame().select(build_name_normalization(pl.first())).to_series()


def normalize_name(name: str) -> str:
    """Return `name` stripped of surrounding white space and in Unicode NFC; unchanged if it has a lone surrogate."""
    if any("\ud800" <= character <= "\udfff" for character in name):
        return name
    return str(normalize_names(pl.Series([name])).item())
