"""Decodes the bytes of lines and Kafka messages as UTF-8, and marks the invalid ones as unreadable."""

import polars as pl


def decode_raw_lines(raw: pl.Series) -> pl.DataFrame:
    """Decode the binary series `raw` as UTF-8, and strip leading whitespace and byte-order marks from each text.

    The result has the columns `raw` and `text`, and `unreadable` (the refusal reason) if any value is invalid UTF-8.
    """
    lines = decode_utf8_lines(raw)
    if is_every_text_an_object(lines["text"]):
        return lines
    return lines.with_columns(pl.col("text").str.strip_chars_start(" \t\r\n\ufeff"))


def decode_utf8_lines(raw: pl.Series) -> pl.DataFrame:
    """Return the columns `raw` and `text`; and `unreadable` (the refusal reason) if any value is invalid UTF-8."""
    lines = pl.DataFrame({"raw": raw, "text": decode_utf8_lossy(raw)})
    is_invalid = lines["text"].cast(pl.Binary) != raw
    if is_invalid.any():
        return lines.with_columns(unreadable=pl.when(is_invalid).then(pl.lit("it is not UTF-8")))
    return lines


def decode_utf8_lossy(raw: pl.Series) -> pl.Series:
    """Return the binary series `raw` as strings, with U+FFFD for each invalid byte sequence."""
    try:
        return raw.cast(pl.String)
    except pl.exceptions.PolarsError:
        texts = [None if value is None else value.decode(errors="replace") for value in raw.to_list()]
        return pl.Series(raw.name, texts, pl.String)


def is_every_text_an_object(texts: pl.Series) -> bool:
    """Return whether all `texts` start with "{", as a JSON object does. The JSON is not validated."""
    # Unlike `starts_with`, a comparison reads only the inline prefix of each string.
    return bool(((texts >= "{") & (texts < "|")).all())
