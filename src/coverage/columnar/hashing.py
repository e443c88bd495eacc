"""Stable hashes, which may be stored. Polars' own hashes change between its versions."""

import polars as pl
from xxhash import xxh3_128_digest

_TEXTS_PER_BATCH = 2_000  # small enough for Python's allocator to reuse the memory


def hash_texts(texts: pl.Series) -> bytes:
    """Return the concatenated XXH3-128 digests of `texts`, 16 bytes each."""
    contents = texts.cast(pl.Binary)
    batches = (contents.slice(start, _TEXTS_PER_BATCH).to_list() for start in range(0, len(texts), _TEXTS_PER_BATCH))
    return b"".join(b"".join(map(xxh3_128_digest, batch)) for batch in batches)
