"""How long `wb.diagnose`, `assert_close` and a sweep take at real sizes, and with what memory."""

import time
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from compare import peak_bytes, report

import workbench as wb

import nki.isa as nisa
import nki.language as nl

TOKENS, WIDTH, TILE = 2048, 128, 128
REPEATS = 3
CAUSES = {"none": None, "overflow": "non-finite", "accumulator": "rounding", "mask": "logic"}


def attention(q: Any, k: Any, v: Any, fault: str) -> Any:
    """One head, with a running maximum and sum for each block of 128 queries."""
    tokens, square = q.shape[0], (TILE, TILE)
    out = nl.ndarray(q.shape, q.dtype, nl.shared_hbm)
    queries, keys = nl.ndarray((WIDTH, tokens), q.dtype), nl.ndarray((WIDTH, tokens), q.dtype)
    nisa.dma_transpose(queries, q)
    nisa.dma_transpose(keys, k)
    for row in range(0, tokens, TILE):
        top, total = nl.full((TILE, 1), -1e30, nl.float32), nl.zeros((TILE, 1), nl.float32)
        result = nl.zeros(square, nl.float8_e4m3 if fault == "accumulator" else nl.float32)
        for column in range(0, row + TILE, TILE):
            product = nl.ndarray(square, nl.float32, nl.psum)
            nisa.nc_matmul(product, queries[:, row : row + TILE], keys[:, column : column + TILE])
            scores = nl.multiply(product, 2.0 if fault == "overflow" else WIDTH**-0.5)
            if column == row:
                test = {"cmp_op": nl.greater_equal, "offset": int(fault == "mask")}
                nisa.affine_select(scores, [[-1, TILE]], 1, scores, -np.inf, **test)
            new_top = nl.maximum(nl.max(scores, axis=1, keepdims=True), top)
            shift = nl.multiply(new_top, 0.0 if fault == "overflow" else -1.0)
            weights, part = nl.ndarray(square, nl.bfloat16), nl.ndarray((TILE, 1), nl.float32)
            nisa.activation_reduce(weights, nl.exp, scores, nl.add, part, bias=shift)
            decay, top = nl.exp(nl.subtract(top, new_top)), new_top
            nisa.scalar_tensor_tensor(total, total, nl.multiply, decay, nl.add, part)
            turned = nl.ndarray(square, nl.bfloat16, nl.psum)
            nisa.nc_transpose(turned, weights)
            mixed = nl.ndarray(square, nl.float32, nl.psum)
            nisa.nc_matmul(mixed, nl.copy(turned), nl.load(v[column : column + TILE]))
            nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, mixed)
        nl.store(out[row : row + TILE], nl.multiply(result, nl.reciprocal(total), dtype=q.dtype))
    return out


def problem(tokens: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(0).standard_normal((3, tokens, WIDTH)).astype(ml_dtypes.bfloat16)
    q, k, v = inputs.astype(np.float32)
    scores = np.where(np.tri(tokens, dtype=bool), q @ k.T * np.float32(WIDTH**-0.5), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return inputs, weights @ v / weights.sum(1, keepdims=True)


def diagnose(inputs: np.ndarray, expected: np.ndarray, fault: str) -> None:
    found = wb.diagnose(attention, *inputs, fault, reference=expected, target="trn2")
    assert found.cause == CAUSES[fault], found


def cpu_seconds(work: Any) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def ratio_of(work: Any, base: Any) -> float:
    times = np.min([(cpu_seconds(work), cpu_seconds(base)) for _ in range(REPEATS)], axis=0)
    return times[0] / times[1]


def scaled(x: Any, width: int = 2048, factor: float = 2.0) -> Any:
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for row in range(0, x.shape[0], TILE):
        for column in range(0, x.shape[1], width):
            part = slice(row, row + TILE), slice(column, column + width)
            nl.store(out[part], nl.tanh(nl.multiply(nl.load(x[part]), factor)))
    return out


def large() -> None:
    """An elementwise kernel of 8192 by 4096."""
    inputs = partial(np.random.default_rng(0).standard_normal, (8192, 4096), np.float32)
    x, widths = inputs(), [256, 512, 1024, 2048]

    def reference(x: np.ndarray) -> np.ndarray:
        return np.tanh(2 * x.astype(np.float64)).astype(np.float32)

    run = partial(wb.run, scaled, x, target="trn2")
    output, expected = run(512).output, reference(x)
    close, plain = (partial(f, output, expected) for f in (wb.testing.assert_close, np.allclose))
    report("assert_close of 8192 x 4096, against np.allclose", ratio_of(close, plain), "at most 3")

    swept = partial(wb.sweep, scaled, {"width": widths}, lambda: inputs(), reference, target="trn2")
    ratio = ratio_of(swept, lambda: ([repr(run(w)) for w in widths], reference(inputs())))
    report("a sweep of 4 points, against its runs and one reference", ratio, "at most 1.5")

    work = partial(wb.diagnose, scaled, x, 512, 3.0, reference=expected, target="trn2")
    ratio = ratio_of(work, partial(run, 512))
    report("diagnose of a wrong constant at 8192 x 4096, against a run", ratio, "at most 10")
    ratio = peak_bytes(work) / peak_bytes(partial(run, 512))
    report("the same: memory", ratio, "a few times")


def main() -> None:
    large()
    inputs, expected = problem(TOKENS)
    run = partial(wb.run, attention, *inputs, "none", target="trn2")
    for fault, cause in CAUSES.items():
        work = partial(diagnose, inputs, expected, fault)
        what = f"diagnose of {TOKENS:,} tokens, cause {cause}, against a right run"
        report(f"{what}: time", ratio_of(work, run), "at most 10")
    for tokens in (TOKENS // 2, TOKENS):
        inputs, expected = problem(tokens)
        base = peak_bytes(partial(wb.run, attention, *inputs, "none", target="trn2"))
        most = max(peak_bytes(partial(diagnose, inputs, expected, fault)) for fault in CAUSES)
        what = f"diagnose of {tokens:,} tokens, {most / 2**20:.0f} MiB, against a right run"
        report(f"{what}: memory", most / base, "no more at twice the tokens")


if __name__ == "__main__":
    main()
