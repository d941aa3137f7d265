"""Packs a place in the random stream into the array that kernels take."""

import numpy as np

from workbench.core.arguments import integer

STREAM_LENGTH = 2**66
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 2**32


def state(seed: int, stream: int = 0, offset: int = 0) -> np.ndarray:
    """A small uint32 array to pass to a kernel, which hands it to `rng.load`.

    It stands for the values from `offset` on, a multiple of 4, of the stream `(seed, stream)`.
    Its shape never changes, so another seed needs no recompile.
    """
    seed, stream, offset = checked_place(seed, stream, offset)
    if offset % 4:
        raise ValueError(f"offset must be a multiple of 4, as values come in fours, not {offset}")
    return philox_state(seed, stream, offset // 4)


def checked_place(seed: int, stream: int, offset: int) -> tuple[int, int, int]:
    return (
        integer("seed", seed, 0, 2**64 - 1),
        integer("stream", stream, 0, 2**64 - 1),
        integer("offset", offset, 0, STREAM_LENGTH - 1),
    )


def philox_state(seed: int, stream: int, block: int) -> np.ndarray:
    """The counter's low word, what all blocks share of the first two rounds, and the later keys."""
    counter_high, counter_low = divmod(block, _WORD)
    keys = [
        (word + number * step) % _WORD
        for number in range(10)
        for word, step in zip((seed % _WORD, seed // _WORD), PHILOX_KEY_STEPS, strict=True)
    ]
    high, low = divmod(PHILOX_MULTIPLIERS[1] * (stream % _WORD), _WORD)
    (plain_high, plain_low), (carried_high, carried_low) = (
        divmod(PHILOX_MULTIPLIERS[0] * (high ^ (counter_high + carry) % _WORD ^ keys[0]), _WORD)
        for carry in (0, 1)
    )
    shared = [stream // _WORD ^ keys[1], low ^ keys[2], plain_high ^ keys[3]]
    shared += [plain_high ^ carried_high, plain_low, plain_low ^ carried_low]
    return np.array([counter_low, *shared, *keys[4:]], np.uint32)


def threefry_state(seed: int, stream: int, block: int) -> np.ndarray:
    """The counter, with the bits that a carry flips after its second word, and the key."""
    high, low = divmod(block, _WORD)
    counter = [low, high, high ^ (high + 1) % _WORD, stream % _WORD, stream // _WORD]
    return np.array([*counter, seed % _WORD, seed // _WORD, 0, 0], np.uint32)
