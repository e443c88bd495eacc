"""Splits bytes into chunks of whole lines, since memory use depends on the line count as well as the byte count."""

from collections.abc import Iterator

import numpy as np

MAX_LINE_COUNT = 500_000
_SLICE_BYTES = 1 << 17  # fits in the CPU cache


def split_by_line_count(content: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield `content` in chunks of at most about `MAX_LINE_COUNT` lines, each with its line count."""
    data, start, newline_count = np.frombuffer(content, np.uint8), 0, 0
    for offset in range(0, len(data), _SLICE_BYTES):
        # Five times faster than `bytes.count`.
        newline_count += int(np.count_nonzero(data[offset : offset + _SLICE_BYTES] == ord("\n")))
        if newline_count >= MAX_LINE_COUNT and offset + _SLICE_BYTES < len(data):
            end = content.rfind(b"\n", 0, offset + _SLICE_BYTES) + 1
            yield content[start:end], newline_count
            start, newline_count = end, 0
    if start < len(content):
        yield content[start:], newline_count + (not content.endswith(b"\n"))
