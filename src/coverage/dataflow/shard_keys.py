"""Routing keys that Bytewax hashes to the worker whose index is the shard's. A mismatch would only unbalance load."""

from functools import cache
from itertools import count

from ..core.step import Shard

_UINT64_MASK = 2**64 - 1
# Each quarter of a SipRound: the two state words, the rotation of the second, and whether the first is rotated too.
_SIP_ROUND = ((0, 1, 13, True), (2, 3, 16, False), (0, 3, 21, False), (2, 1, 17, True))


@cache
def get_routing_key(shard: Shard) -> str:
    """Returns a Bytewax key that routes to the worker of `shard`: its hash modulo `shard.count` is `shard.index`."""
    candidates = (f"{shard.index}.{attempt}" for attempt in count())
    return next(key for key in candidates if _compute_siphash13(key.encode() + b"\xff") % shard.count == shard.index)


def _compute_siphash13(message: bytes) -> int:
    """Returns the SipHash-1-3 of `message` with a zero key, which is Rust's default hasher."""
    state = [0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573]
    padded = message + bytes(7 - len(message) % 8) + bytes([len(message) % 256])
    for offset in range(0, len(padded), 8):
        word = int.from_bytes(padded[offset : offset + 8], "little")
        state[3] ^= word
        _apply_sip_round(state)
        state[0] ^= word
    state[2] ^= 0xFF
    for _ in range(3):
        _apply_sip_round(state)
    return state[0] ^ state[1] ^ state[2] ^ state[3]


def _apply_sip_round(state: list[int]) -> None:
    """Applies one SipHash round, in place, to the four 64-bit words of `state`."""
    for first, second, rotation_bits, rotates_first in _SIP_ROUND:
        state[first] = (state[first] + state[second]) & _UINT64_MASK
        state[second] = _rotate_left(state[second], rotation_bits) ^ state[first]
        if rotates_first:
            state[first] = _rotate_left(state[first], 32)


def _rotate_left(word: int, bit_count: int) -> int:
    """Returns the 64-bit `word` rotated left by `bit_count` bits."""
    return (word << bit_count | word >> 64 - bit_count) & _UINT64_MASK
