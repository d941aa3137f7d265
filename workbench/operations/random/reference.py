"""The generators and the stream in NumPy."""

import numpy as np

from workbench.operations.random.states import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS

_THREEFRY_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_THREEFRY_PARITY = 0x1BD11BDA

_CHUNK = 65536  # blocks at a time: their few MB of temporaries stay in the last-level cache


def mulhilo32(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    product = np.multiply(a, b, dtype=np.uint64)
    return (product >> 32).astype(np.uint32), product.astype(np.uint32)


def philox4x32(counters: np.ndarray, keys: np.ndarray, rounds: int = 10) -> np.ndarray:
    """Works in place on uint64 rows, words 0 and 2 together and words 1 and 3 together."""
    even, odd, key = (
        rows.astype("<u8", order="C") for rows in (counters.T[0::2], counters.T[1::2], keys.T)
    )
    multipliers, key_steps = np.array([PHILOX_MULTIPLIERS, PHILOX_KEY_STEPS], np.uint64)[..., None]
    for _ in range(rounds):
        even *= multipliers
        products = even[::-1]
        odd ^= key
        # Moving along by one 32-bit word brings each high half down, without a pass to shift it.
        odd.view("<u4")[:, :-1] ^= products.view("<u4")[:, 1:]
        odd &= 0xFFFFFFFF
        even, odd = odd, products
        key += key_steps
    return np.stack([even[0], odd[0], even[1], odd[1]], 1, dtype=np.uint32, casting="unsafe")


def threefry4x32(counters: np.ndarray, keys: np.ndarray, rounds: int = 20) -> np.ndarray:
    key = [*keys.T, np.bitwise_xor.reduce(keys, axis=1) ^ np.uint32(_THREEFRY_PARITY)]
    x = [counters[:, i] + key[i] for i in range(4)]
    for number in range(rounds):
        pairs = ((0, 1), (2, 3)) if number % 2 == 0 else ((0, 3), (2, 1))
        for (a, b), rotation in zip(pairs, _THREEFRY_ROTATIONS[number % 8], strict=True):
            x[a] = x[a] + x[b]
            x[b] = (x[b] << rotation | x[b] >> (32 - rotation)) ^ x[a]
        if number % 4 == 3:
            injection = number // 4 + 1
            x = [x[i] + key[(injection + i) % 5] for i in range(4)]
            x[3] += injection
    return np.stack(x, axis=1)


def uniform(words: np.ndarray) -> np.ndarray:
    return np.multiply((words >> 8).view(np.int32), 2**-24, dtype=np.float32)


def open_uniform(words: np.ndarray) -> np.ndarray:
    return words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


def box_muller(words: np.ndarray) -> np.ndarray:
    """The radius's uniform is rounded as the stream defines; the rest is done in float64."""
    radius = np.sqrt(-2 * np.log(open_uniform(words[0::2]), dtype=np.float64))
    angle = 2 * np.pi * uniform(words[1::2]).astype(np.float64)
    normals = np.empty(words.size, np.float32)
    normals[0::2], normals[1::2] = radius * np.cos(angle), radius * np.sin(angle)
    return normals


def gumbel(words: np.ndarray) -> np.ndarray:
    return -np.log(-np.log((words + 0.5) / 2**32))


_KINDS = {"uniform": uniform, "normal": box_muller, "gumbel": gumbel}


def draw(
    distribution: str, generator: str, n: int, seed: int, stream: int, offset: int, rounds: int = 10
) -> np.ndarray:
    first, skip = divmod(offset, 4)
    blocks = (skip + n + 3) // 4
    values = np.empty((blocks, 4), np.uint32 if distribution == "bits" else np.float32)
    key = np.array([[seed % 2**32, seed >> 32, 0, 0]], np.uint32)
    counters = np.empty((4, min(blocks, _CHUNK)), np.uint32)
    counters[2], counters[3] = stream % 2**32, stream >> 32
    for start in range(0, blocks, _CHUNK):
        index = np.arange(min(_CHUNK, blocks - start), dtype=np.uint64) + np.uint64(first + start)
        chunk = counters[:, : index.size]
        chunk[0], chunk[1] = index, index >> 32
        if generator == "philox":
            words = philox4x32(chunk.T, key[:, :2], rounds).ravel()
        else:
            words = threefry4x32(chunk.T, key).ravel()
        if distribution != "bits":
            words = _KINDS[distribution](words)
        values[start : start + index.size] = words.reshape(-1, 4)
    return values.ravel()[skip : skip + n]
