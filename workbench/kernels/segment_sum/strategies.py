"""The kernel of every strategy that reduces its points piece by piece, into partial totals."""

from __future__ import annotations

from typing import Any

import nki

from .onehot import Digits, by_digits, by_one_hot
from .scatter import by_batches, by_dense_tables
from .shared import Piece, Reduction, total


@nki.jit
def piecewise_kernel(indices: Any, values: Any, take: Any, layout: Any, tiling: Any) -> Any:
    """`tiling` is the strategy, the rows of a piece, the columns of a block, and its options."""
    strategy, rows, columns, options = tiling
    reduction = Reduction(indices, values, take, layout)
    digits: Any = Digits(reduction, options) if strategy == "blocked" else None
    for group in range(reduction.groups):
        for part in range(reduction.parts):
            for row in range(0, reduction.rows, rows):
                piece = Piece(reduction, group, part, row, min(rows, reduction.rows - row))
                if strategy == "blocked":
                    by_digits(reduction, piece, columns, digits)
                elif strategy == "batched":
                    by_batches(reduction, piece, columns, options)
                elif strategy == "scatter_set":
                    by_dense_tables(reduction, piece, columns, options[1])
                else:
                    by_one_hot(reduction, piece, columns, strategy, options)
    return total(reduction)
