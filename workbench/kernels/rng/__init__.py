"""Random numbers on chip, for use inside a kernel.

    gen = rng.load(state)        # `state` is a kernel argument, made on the host by `state(seed)`
    rng.normal(tile, gen)        # fresh numbers at every call
    rng.normal(tile, gen, start=row * columns + column, row_stride=columns)

With `start`, `tile[p, w]` gets value `offset + start + p * row_stride + w` of the stream, so a
matrix gets the same numbers however it is tiled.
"""

from .tiles import bits, dropout, gumbel, load, normal, round, uniform

__all__ = ["bits", "dropout", "gumbel", "load", "normal", "round", "uniform"]
