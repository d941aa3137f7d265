"""Parquet tables made from Neuron Explorer's documented schemas. No device gave these."""

import io
import json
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
    rows = [instruction("Vector", 10_000, 10_400, sys.argv[2] or None, "TENSOR_SCALAR")]
    summary = [{"total_time": float(sys.argv[3])}]
    write_tables(sys.argv[1], Instruction=rows, Summary=summary, Metadata=metadata())
