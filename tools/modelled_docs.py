"""Rewrite the built-in kernels' modelled times in the README and the manual."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import workbench as wb

ROOT = Path(__file__).parent.parent
PEAK_TFLOPS = {"trn1": 92, "trn2": 79, "trn3": 79}


def microseconds(timeline: Any) -> str:
    low, high = (f"{ns / 1e3:,.0f}" for ns in timeline.range_ns)
    return f"{timeline.total_ns / 1e3:,.0f} us ({low} to {high})"


def gemm(target: str, lnc: int = 1, method: str = "auto") -> tuple[str, str]:
    """Its time, and its share of the peak."""
    square = wb.Spec((2048, 2048), "bfloat16")
    epilogue = [{"op": "bias", "bias": wb.Spec(2048, "float32")}, {"op": "relu"}]
    timeline = wb.estimate(wb.gemm, square, square, epilogue, method=method, target=target, lnc=lnc)
    share = 2 * 2048**3 / timeline.total_ns / (1e3 * PEAK_TFLOPS[target] * lnc)
    return microseconds(timeline), f"{share:.0%}"


def rows() -> Iterator[tuple[str, str, str]]:
    """A page, the start of a row of one of its tables, and the cells that follow that one."""
    pair = {"target": "trn2", "lnc": 2}
    normals = wb.estimate(wb.random.normal, 2**22, **pair)
    points = wb.Spec(2**20, "float32"), wb.Spec(2**20, "int32"), 64
    scatter = wb.estimate(wb.reduce.segment_sum, *points, target="trn1")
    tokens = wb.Spec((8192, 768), "bfloat16"), wb.Spec(8192, "int32"), 50_000
    gradient = wb.estimate(wb.reduce.segment_sum, *tokens, axis=0, **pair)
    yield "README.md", "[4,194,304 Philox normals]", f"{microseconds(normals)}, modelled"
    yield "README.md", "[Scatter-add]", f"{microseconds(scatter)}, modelled"
    yield "README.md", "[An embedding's gradient]", f"{microseconds(gradient)}, modelled"
    yield "README.md", "[2048^3 bfloat16 GEMM]", "{}, modelled: {} of peak".format(*gemm("trn2"))
    for target, lnc, method in (
        ("trn1", 1, "auto"),
        ("trn2", 1, "auto"),
        ("trn2", 1, "simple"),
        ("trn2", 2, "auto"),
        ("trn3", 1, "auto"),
    ):
        yield (
            "docs/gemm.md",
            f"{target} | {lnc} | `{method}`",
            " | ".join(gemm(target, lnc, method)),
        )


def pages() -> dict[Path, str]:
    """Each page's text, with today's times."""
    texts: dict[Path, str] = {}
    for page, start, cells in rows():
        text = texts.get(ROOT / page) or (ROOT / page).read_text()
        row = rf"(?m)^(\| {re.escape(start)}.*? \| ).*"
        texts[ROOT / page], found = re.subn(row, rf"\g<1>{cells} |", text)
        if found != 1:
            raise SystemExit(f"{page} must have one row that starts with {start}")
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
