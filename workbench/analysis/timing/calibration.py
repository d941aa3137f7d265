"""A chip's figures as the user's own device gave them, from a saved report of `wb.probe`."""

import math
from dataclasses import replace
from typing import Any

from workbench.core.platform.environment import CALIBRATION_VARIABLE, variable
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.process.files import reading_json, users_path

PROBES_FORMAT, PROBES_VERSION = "nki-workbench probes", 1
PROBED_LARGE_WIDTH = 2048  # of the float32 tile that measures the DMA engines' rate


def calibrated(target: Target) -> Target:
    """`target` itself, unless the user has named a report of that chip."""
    if (name := variable(CALIBRATION_VARIABLE)) is None:
        return target
    path = users_path(name)
    if not path.is_file():
        raise ValueError(f"{CALIBRATION_VARIABLE} names {path}, which is not a file")
    with reading_json(path, "a report of probes", PROBES_FORMAT, PROBES_VERSION) as report:
        chip, sdk = report["target"], report["sdk_version"]
        costs = {
            result["name"]: (float(result["measured_ns"]), float(result["modelled_ns"]))
            for result in report["results"]
            if 0 < (result["measured_ns"] or 0) < math.inf
        }
    if not costs:
        problem = f"{CALIBRATION_VARIABLE} names {path}, which has no measured cost"
        raise ValueError(f"{problem}. Save wb.probe('hardware', only='costs') on a device")
    if chip != target.name:
        return target
    origin = f"{path.name} ({len(costs)} of its costs, measured with NKI {sdk})"
    return replace(target, calibration=origin, **_figures(target, costs))


def _figures(target: Target, costs: dict[str, tuple[float, float]]) -> dict[str, Any]:
    """Each probe sets one figure, after what the probes before it explain."""

    def ratio(name: str, otherwise: float = 1.0) -> float:
        return costs[name][0] / costs[name][1] if name in costs else otherwise

    def excess_ns(name: str, explained_ns: float = 0.0) -> float:
        return costs[name][0] - costs[name][1] - explained_ns if name in costs else 0.0

    vector, matmul = ratio("vector-float32"), ratio("matmul-bfloat16")
    float32 = ratio("matmul-float32", matmul) / matmul
    reciprocal = ratio("reciprocal-cost", vector) / vector
    swdge_ns = max(target.swdge_ns + excess_ns("dma-issue"), 1.0)
    later_ns = excess_ns("dma-small") / 2  # a round trip is two DMAs
    row_bytes = 4 * PROBED_LARGE_WIDTH * PARTITIONS / target.dma_engines
    move_ns = row_bytes / target.dma_bytes_per_ns + excess_ns("dma-large", 2 * later_ns) / 2
    index_ns = target.swdge_index_ns + excess_ns("dma-gather", later_ns) / PARTITIONS
    return {
        "vector_ghz": target.vector_ghz / vector,
        "scalar_ghz": target.scalar_ghz / ratio("activation-cost"),
        "gpsimd_ghz": target.gpsimd_ghz / ratio("gpsimd-add"),
        "tensor_sustained_share": target.tensor_sustained_share / matmul,
        "float32_matmul_passes": target.float32_matmul_passes * float32,
        "reciprocal_cycles": target.reciprocal_cycles * reciprocal,
        "swdge_ns": swdge_ns,
        "dma_latency_ns": max(target.dma_latency_ns + later_ns, swdge_ns),
        "dma_bytes_per_ns": row_bytes / max(move_ns, 1.0),
        "swdge_index_ns": max(index_ns, 0.0),
        "launch_ns": max(target.launch_ns + excess_ns("launch", 4 * later_ns), 0.0),
    }
