"""The tables follow the documented schemas, and the JSON the layout of published profiles."""

import json

import pytest

import workbench as wb
from tests.standins.kernels import X, scale
from tests.standins.profiles import instruction, metadata, profile_like, write_tables
from workbench.analysis import profiles

CLOCK = 1_790_000_000_000_000_001  # more digits than a float has
ROWS = [
    instruction("Tensor", CLOCK + 100, CLOCK + 400, "k.py:7", "MATMUL"),
    instruction("tensor", CLOCK + 300, CLOCK + 600, '["k.py:7", "k.py:9"]', "MATMUL"),
    instruction("Vector", CLOCK, CLOCK + 5000, "k.py:8", "EVENT_SEMAPHORE"),
    instruction("Vector", CLOCK + 600, CLOCK + 701, kernel_instruction_name="inst.4:0"),
    instruction("Vector", CLOCK + 600, CLOCK + 650, "/my kernels/k.py:8", pcore_idx=1),
    instruction("Scalar", CLOCK + 50, CLOCK + 60, bir_debug_info_source_location="k.py:3"),
    instruction("Sync", CLOCK, CLOCK + 10, "k.py:5", "WRITE")
    | {"dma_trigger_start_ts": CLOCK + 20},
]
TABLES = {
    "Instruction": ROWS,
    "KernelInstructions": [
        {"kernel_instruction_name": "inst.4:0", "file_path": "/my kernels/k.py", "line_number": 8}
    ],
    "DmaPacketAggregated": [
        {"start_ts": CLOCK + 20, "end_ts": CLOCK + 90},
        {"start_ts": CLOCK + 800, "end_ts": CLOCK + 805},
    ],
    "Summary": [{"total_time": 1.5e-5, "scalar_engine_active_time": 1.2e-8}],
    "Metadata": metadata(),
}
BY_LINE = {7: {"tensor": 500}, 8: {"vector": 151}, 5: {"sync": 10, "dma": 70}, 3: {"scalar": 10}}


def load(folder, **changes):
    kept = {name: rows for name, rows in (TABLES | changes).items() if rows}
    return wb.load_profile(write_tables(folder, **kept))


def lines(profile):
    return {row.line: row.by_engine for row in profile.by_line}


def test_times_by_engine_and_by_line(tmp_path):
    profile = load(tmp_path)
    assert profile.total_ns == pytest.approx(15_000)
    busy = {"tensor": 500, "vector": 101, "scalar": 10, "sync": 10, "dma": 75}
    assert profile.busy_ns == pytest.approx(busy)
    assert list(lines(profile).items()) == list(BY_LINE.items())
    assert profile.by_line[1].file == "/my kernels/k.py"
    assert (profile.instance_type, profile.notes) == ("trn1.2xlarge", ())
    assert "k.py:7" in repr(profile) and "measured on trn1.2xlarge" in profile._repr_html_()


def test_a_split_table_is_read_whole_and_a_lost_part_is_noted(tmp_path):
    parts = {f"Instruction_{n}": [row] for n, row in enumerate(ROWS)}
    assert load(tmp_path / "a", Instruction=None, **parts) == load(tmp_path / "b")
    (tmp_path / "a/Instruction_1.parquet").unlink()
    assert "parts of the Instruction table are missing" in wb.load_profile(tmp_path / "a").notes[0]


@pytest.mark.parametrize(
    ("changes", "note", "has_lines"),
    [
        ({"Summary": None}, "the total is unknown", True),
        ({"Instruction": None}, "nothing is known by line", False),
        ({"Instruction": [instruction("Vector", 0, 5)]}, "NKI_DEBUG_INFO=True", False),
        ({"Metadata": metadata("26.0.0")}, "schema 26.0.0, newer", True),
        ({"Instruction": [{"engine": "x", "begin": 1}]}, "no column start_ts", False),
        ({"Instruction": [{"engine": "x", "start_ts": "1", "end_ts": "2"}]}, "numbers", False),
        ({"DmaPacketAggregated": None}, "leave out 100% of DMA", True),
        ({"DmaPacketAggregated": [{"start_ts": 1, "stop": 2}]}, "no column end_ts", True),
        ({"DmaPacketAggregated": [{"start_ts": 1, "end_ts": 2}]}, "dma_trigger_end_ts", True),
        ({"Instruction": [{"engine": "x", "start_ts": 1, "end_ts": 2}]}, "no column opcode", False),
        ({"Warning": [{"message": "Missing DMA metadata"}]}, "warns: Missing DMA", True),
    ],
)
def test_what_is_missing_gives_a_partial_result_and_a_note(tmp_path, changes, note, has_lines):
    profile = load(tmp_path, **changes)
    assert note in repr(profile) and bool(profile.by_line) == has_lines
    assert (profile.total_ns is None) == ("Summary" in changes)


def test_a_damaged_or_huge_table_leaves_the_rest(tmp_path, monkeypatch):
    load(tmp_path)
    (tmp_path / "Summary.parquet").write_bytes(b"PAR1 cut short")
    profile = wb.load_profile(tmp_path)
    assert "Summary.parquet cannot be read" in profile.notes[0] and lines(profile) == BY_LINE
    monkeypatch.setattr(profiles, "MAX_ROWS", 3)
    assert "Instruction has over 3 rows" in repr(load(tmp_path))


def test_the_tables_are_found_under_a_data_path(tmp_path):
    assert load(tmp_path / "profiles/global/one@latest") == wb.load_profile(str(tmp_path))
    load(tmp_path / "profiles/global/two@latest")
    with pytest.raises(ValueError, match="holds 2 profiles"):
        wb.load_profile(tmp_path)


def test_what_is_no_profile_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        wb.load_profile(tmp_path / "absent")
    (tmp_path / "profile.ntff").touch()
    for path in (tmp_path, tmp_path / "profile.ntff"):
        with pytest.raises(ValueError, match="neuron-explorer view"):
            wb.load_profile(path)
    with pytest.raises(ValueError, match="no Summary or Instruction table"):
        wb.load_profile(write_tables(tmp_path, Metadata=metadata()))


def test_measured_beside_modelled(tmp_path):
    run = wb.run(scale, X)
    both = profile_like(run, tmp_path / "a", slower=2).beside(run)
    assert both.total.measured_ns == pytest.approx(2 * both.total.modelled_ns)
    assert all(pair.measured_ns and pair.modelled_ns for pair in both.lines)

    step = run.trace[1]
    rows = [instruction("Vector", 0, 123, f"kernels.py:{step.line}"), ROWS[0]]
    both = load(tmp_path / "b", Instruction=rows).beside(run.timeline)
    pairs = {(pair.file, pair.line): pair for pair in both.lines}
    assert pairs[step.file, step.line].measured_ns == 123 and pairs["k.py", 7].modelled_ns is None
    assert "modelled / measured" in both._repr_html_()


def test_a_long_transfer_is_charged_to_the_line_that_flow_names(tmp_path):
    rows = [
        instruction("GpSimd", 0, 50, "k.py:5", "DMA_INDIRECT", id=1),
        instruction("GpSimd", 0, 70_000, "k.py:5", "DGE_DESCS_BUILD", id=2, sub_row=1),
        instruction("Vector", 80_100, 80_500, "k.py:6", id=3),
    ]
    transfers = [
        {"id": 9, "start_ts": 100, "end_ts": 80_100, "queue_type": "software_dynamic"},
        {"id": 3, "start_ts": 0, "end_ts": 90, "queue_type": "instruction"},
    ]
    flow = [
        {"in_id": 1, "out_id": 9, "in_table": "instruction", "out_table": "dma_block"},
        {"in_id": 3, "out_id": 9, "in_table": "instruction", "out_table": "instruction"},
    ]
    tables = {"Instruction": rows, "DmaPacketAggregated": transfers, "Flow": flow}
    profile = load(tmp_path, **tables, Summary=[{"total_time": 9e-5}])
    assert list(lines(profile).items()) == [
        (5, {"gpsimd": 50, "dma": 80_000}),
        (6, {"vector": 400}),
    ]
    assert (profile.busy_ns["dma"], profile.notes) == (80_000, ())


TRANSFERS = [
    {"id": 8, "start_ts": 100, "end_ts": 40_100},
    {"id": 9, "start_ts": 40_100, "end_ts": 80_100},
]


@pytest.mark.parametrize(
    ("schema", "own", "transfers"),
    [
        ("7.4.0", {"dma_trigger_start_ts": 100, "dma_trigger_end_ts": 80_100}, None),
        ("12.0.1", {"dma_trigger_start_ts": 100, "dma_last_trigger_start_ts": 40_100}, TRANSFERS),
        ("25.0.0", {}, [row | {"trigger": 10} for row in TRANSFERS]),
    ],
)
def test_each_schemas_way_to_tie_a_transfer_to_its_line(tmp_path, schema, own, transfers):
    rows = [
        instruction("scalar", 10, 30, "k.py:4"),
        instruction("sync", 10, 60, "k.py:5", "DMA_DIRECT2D", **own),
        instruction("vector", 10, 410, "k.py:6"),
    ]
    tables = {"Instruction": rows, "DmaPacketAggregated": transfers, "Metadata": metadata(schema)}
    profile = load(tmp_path, **tables, Summary=[{"total_time": 9e-5}])
    assert (profile.by_line[0].line, profile.notes) == (5, ())
    assert profile.by_line[0].by_engine == {"sync": 50, "dma": 80_000}


def test_the_share_of_transfers_without_a_line_is_given(tmp_path):
    rows = [instruction("sync", 10, 60, "k.py:5", "WRITE", dma_trigger_start_ts=100)]
    assert "50% of DMA" in repr(load(tmp_path, Instruction=rows, DmaPacketAggregated=TRANSFERS))


def report(ticks=1, **changes):
    def row(start, duration, core, **more):
        return {"timestamp": start * ticks, "duration": duration * ticks, "subgraph": core, **more}

    matmul = {"label": "TensorMatrix", "subgroup": "Tensor", "opcode": "MATMUL"}
    return {
        "summary": [
            {"total_time": 1e-6, "tensor_engine_active_time": 5e-7, "instance_type": "trn2.3xlarge"}
        ],
        "instruction": [
            row(100, 300, "sg00", **matmul, nki_source_location="k.py:7"),
            row(100, 200, "sg01", **matmul, nki_source_location="k.py:7"),
        ],
        "dma": [row(500, 40, "sg00", subgroup="Q0-E75"), row(520, 40, "sg00", subgroup="Q0-E76")],
        "warnings": [{"message": "Missing HLO stats in the NEFF"}],
        **changes,
    }


@pytest.mark.parametrize("ticks", [1, 1000])
def test_json_gives_the_busiest_core_and_not_the_summarys_sum(tmp_path, ticks):
    (tmp_path / "p.json").write_text(json.dumps(report(ticks)), encoding="utf-8-sig")
    profile = wb.load_profile(tmp_path / "p.json")
    assert (profile.total_ns, profile.instance_type) == (1000, "trn2.3xlarge")
    assert profile.busy_ns == {"tensor": 300, "dma": 60} and lines(profile) == {7: {"tensor": 500}}
    assert "HLO" not in repr(profile)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(report())[:50], "cut short"),
        ("[1]", "--output-format=json"),
        (json.dumps(report(metadata=[{"is_simulation": True}])), "not measured"),
    ],
)
def test_json_that_is_no_measured_profile_is_refused(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        wb.load_profile(tmp_path / "p.json")
