"""Parquet tables made from Neuron Explorer's documented schemas. No device gave these."""

import io
import json
import os
import sys
from pathlib import Path

import pyarrow.json
from pyarrow import parquet


def write_tables(folder, **tables):
    """Each table is a list of rows."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        # By way of JSON, since pyarrow imports pandas to read a list, which takes half a second.
        lines = io.BytesIO("\n".join(map(json.dumps, rows)).encode())
        parquet.write_table(pyarrow.json.read_json(lines), folder / f"{name}.parquet")
    return folder


def instruction(engine, start, end, location=None, opcode="COPY", **more):
    times = {"start_ts": start, "end_ts": end, "duration_ns": end - start}
    return {"engine": engine, "opcode": opcode, **times, "nki_source_location": location, **more}


def metadata(version="25.0.0"):
    return [{"profile_schema_version": version, "instance_type": "trn1.2xlarge"}]


def profile_like(run, folder, slower=1.25):
    """The profile of a device that takes `slower` times as long as the model says."""
    from workbench.analysis.profiles import load_profile

    timeline, rows, transfers = run.timeline, [], []
    for step, start, end in zip(run.trace, timeline.start_ns, timeline.end_ns, strict=True):
        start, end = round(start * slower), round(end * slower)
        place, core = f"{step.file}:{step.line}", {"pcore_idx": step.core}
        if step.engine == "dma":
            moved = {"dma_trigger_start_ts": start + 50}
            transfers.append({"start_ts": start + 50, "end_ts": end, **core})
            rows.append(instruction("Sync", start, start + 50, place, "WRITE", **core, **moved))
        else:
            rows.append(
                instruction(step.engine.title(), start, end, place, step.op.upper(), **core)
            )
    summary = [{"total_time": timeline.total_ns * slower / 1e9}]
    tables = {"Instruction": rows, "DmaPacketAggregated": transfers, "Summary": summary}
    return load_profile(write_tables(folder, **tables, Metadata=metadata()))


if __name__ == "__main__":  # for the stand-in profiler: a folder, a source line and the seconds
    place, version = sys.argv[2] or None, os.environ.get("STANDIN_VERSION", "0.6")[:3]
    rows = [
        instruction("GpSimd", 9_000, 9_050, place, "DMA_DIRECT2D", id=1),
        instruction("GpSimd", 9_000, 9_900, place, "DGE_DESCS_BUILD", id=2, sub_row=1),
        instruction("Vector", 10_000, 10_400, place, "TENSOR_SCALAR", id=3),
    ]
    tables = {"Warning": [{"message": "Missing additional dynamic DMA metadata"}]}
    if Path("dge").exists():
        tables = {
            "DmaPacketAggregated": [{"id": 7, "start_ts": 9_200, "end_ts": 10_000}],
            "Flow": [{"in_id": 1, "out_id": 7, "out_table": "dma_block"}],
        }
    schema = {"0.6": "7.4.0", "0.7": "12.0.1", "0.8": "25.0.0"}.get(version, "40.0.0")
    tables |= {"Summary": [{"total_time": float(sys.argv[3])}], "Metadata": metadata(schema)}
    write_tables(sys.argv[1], Instruction=rows, **tables)
