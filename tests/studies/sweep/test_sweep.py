import linecache
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import count_up, double, ramp

import nki.isa as nisa
import nki.language as nl

CELL = """\
import os

import numpy as np

import nki
import nki.isa as nisa
import nki.language as nl

FACTOR = 2.0

def multiply(tile):
    nisa.tensor_scalar(tile, tile, nl.multiply, FACTOR)

@nki.jit
def scale(x):
    tile = nl.ndarray([size for size in x.shape], x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    multiply(tile)
    nisa.dma_copy(x, tile)
    return x

def inputs(columns):
    if columns == 13:
        os._exit(1)
    return np.ones((4, columns), np.float32)
"""


def define(source, file="<cell 1>"):
    """As a notebook does: the code is in no module, and its text is on no disk."""
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def sweep(*args, **options):
    return wb.sweep(*args, progress=False, **options)


def twice(x):
    return 2 * x


def test_the_best_is_the_fastest_point_that_is_right():
    # A tile of 48 is the fastest of all, as it skips a quarter of the work.
    result = sweep(double, {"tile": [8, 32, 48, 0]}, [ramp(64)], twice)
    assert result.table["correct"].tolist() == [True, True, False, False]
    assert result.table["modelled_us"].idxmin() == 2
    assert result.best == {"tile": 32}
    assert "ZeroDivisionError" in result.table["error"][3]
    assert result.table["modelled_us"][1] == wb.estimate(double, ramp(64), 32).total_ns / 1e3
    assert repr(result).startswith("sweep of double, 4 points: 2 right, 1 wrong")
    assert "output[0:4, 48:64]" in result._repr_html_()


def test_names_go_to_the_inputs_the_kernel_and_the_launch():
    grid = {"columns": np.array([16, 32]), "tile": [4, 16], "target": ["trn1", "trn2"]}
    result = sweep(double, grid, lambda columns, rows: ramp(columns, rows=rows), twice, rows=2)
    assert result.table["correct"].all()
    last = wb.estimate(double, ramp(32, rows=2), tile=16, target="trn2")
    assert result.table["modelled_us"].iloc[-1] == last.total_ns / 1e3
    best = result.best_by()
    assert best[["columns", "tile", "target"]].to_numpy().tolist() == [
        [columns, 16, target] for columns in (16, 32) for target in ("trn1", "trn2")
    ]
    assert len(result.best_by("target")) == 2
    axes = result.plot("tile").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("tile", "modelled time (us)")
    assert axes.lines[0].get_ydata().tolist() == result.table["modelled_us"][[0, 2]].tolist()


def test_inputs_may_be_keywords():
    assert sweep(double, {"tile": [4]}, {"x": ramp()}, twice).table["correct"].all()


def test_each_point_gets_fresh_inputs():
    x = ramp()
    result = sweep(count_up, {"times": [1, 2]}, x, lambda x, times: x + times)
    assert result.table["correct"].all()
    np.testing.assert_array_equal(x, ramp())


def test_specs_are_timed_without_being_run():
    result = sweep(double, {"tile": [4, 8]}, wb.Spec((4, 8), "float32"))
    assert result.table["correct"].isna().all()
    assert result.best == {"tile": 8}


def test_points_that_the_model_cannot_tell_from_the_best_are_marked():
    def inputs(columns):
        return wb.Spec((128, columns), "float32")

    result = sweep(double, {"columns": [4096, 8192], "tile": [32, 1024, 2048]}, inputs)
    for _, rows in result.table.groupby("columns"):
        ranges = [
            wb.estimate(double, inputs(rows["columns"].max()), t).range_ns for t in rows["tile"]
        ]
        assert rows["modelled_low_us"].tolist() == [low / 1e3 for low, _ in ranges]
        assert rows.sort_values("modelled_us")["ties_best"].tolist() == [False, True, False]
    assert "too close for the model to tell: columns=4096" in repr(result)
    assert result._repr_html_().count("too close") == 2
    assert len(result.plot("tile").axes[0].lines[-1].get_xdata()) == 2


def test_a_point_beyond_the_range_of_the_best_ties_if_its_own_range_reaches_that():
    table = sweep(double, {"tile": range(64, 2049, 64)}, wb.Spec((128, 4096), "float32")).table
    table = table[table["findings"] == ""]
    limit = table["modelled_high_us"][table["modelled_us"].idxmin()]
    beyond = table[(table["modelled_us"] > limit) & (table["modelled_low_us"] < limit)]
    assert len(beyond) and beyond["ties_best"].all()


def scatter(x, rows, clears):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    if clears:
        nl.store(out, nl.zeros(x.shape, x.dtype))
    nisa.dma_copy(out.ap([[8, 4], [1, 8]], vector_offset=nl.load(rows)), nl.load(x))
    return out


def test_a_point_that_was_not_checked_is_best_only_for_want_of_another_and_says_so():
    specs = wb.Spec((4, 8), "float32"), wb.Spec((4, 1), "int32")
    both = sweep(scatter, {"clears": [False, True]}, specs)
    assert both.table["modelled_us"].idxmin() == 0 and both.best == {"clears": True}
    assert "ruled out: clears=False: not-checked" in repr(both)
    alone = sweep(scatter, {"clears": [False]}, specs)
    assert alone.best == {"clears": False}
    assert repr(alone).endswith("but it has findings: not-checked")


def product(a, b, width):
    out, left = nl.ndarray(b.shape, nl.float32, nl.shared_hbm), nl.load(a)
    for first in range(0, b.shape[1], width):
        total = nl.ndarray((128, width), nl.float32, nl.psum)
        nisa.nc_matmul(total, left, nl.load(b[:, first : first + width]))
        nl.store(out[:, first : first + width], nl.copy(total))
    return out


def test_a_point_that_cannot_compile_is_not_best_on_specs_either():
    specs = wb.Spec((128, 128), "bfloat16"), wb.Spec((128, 16384), "bfloat16")
    result = sweep(product, {"width": [256, 512, 1024]}, specs, target="trn2")
    assert (result.table["errors"] > 0).tolist() == [False, False, True]
    assert result.best["width"] <= 512


def test_without_a_correct_point_there_is_no_best():
    result = sweep(double, {"tile": [0, "wide"]}, ramp())
    assert result.best is None
    assert "tile=0: ZeroDivisionError" in repr(result)
    assert "2 failed" in result._repr_html_()
    assert result.plot()._repr_png_()


def test_measure_adds_columns_for_many_seeds():
    def mean(run):
        return {"mean": run.output.mean()}

    with ThreadPoolExecutor(2) as pool:
        result = sweep(wb.random.uniform, {"seed": range(3)}, n=64, measure=mean, executor=pool)
    expected = [
        wb.random.uniform(64, seed=seed, runner="reference").output.mean() for seed in range(3)
    ]
    assert result.table["mean"].tolist() == expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_counts_points_but_not_into_a_log(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    wb.sweep(double, {"tile": [4, 8]}, ramp())
    assert ("0/2" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize(
    ("grid", "options", "error", "message"),
    [
        ({"tiles": [4]}, {}, ValueError, "did you mean 'tile'"),
        ({"tile": 4}, {}, TypeError, r"such as \[4\]"),
        ({"target": "trn1"}, {}, TypeError, "list of values"),
        ({"tile": []}, {}, ValueError, "no values"),
        ({}, {}, TypeError, "grid must map"),
        ({"tile": range(10**12)}, {}, ValueError, "limit of 1,000,000"),
        ({"tile": [4]}, {"tile": 8}, ValueError, "both"),
        ({"tile": [4]}, {"target": "trn9"}, ValueError, "unknown target"),
        ({"tile": [4]}, {"executor": 4}, TypeError, "executor must be"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(grid, options, error, message):
    with pytest.raises(error, match=message):
        sweep(double, grid, ramp(), **options)


def check_that_only_the_deadly_point_is_lost(executor, error):
    cell = define(CELL)
    grid = {"columns": [4, 13, 8, 16]}
    options = {"executor": executor, "nki_version": "0.3"}
    table = sweep(cell["scale"], grid, cell["inputs"], lambda x: 2 * x, **options).table
    assert table["correct"].tolist() == [True, False, True, True]
    assert error in table["error"][1]
    # The comprehension is found in the cell's text, so that reached the worker too.
    assert table["findings"][0] == "wont-compile"


def test_a_process_pool_whose_worker_dies():
    with ProcessPoolExecutor(1) as pool, pytest.warns(UserWarning, match="a worker died"):
        check_that_only_the_deadly_point_is_lost(pool, "BrokenProcessPool")


def test_a_dask_cluster_whose_worker_dies(tmp_path):
    distributed = pytest.importorskip("distributed")
    import dask

    settings = {"distributed.scheduler.allowed-failures": 0, "temporary-directory": str(tmp_path)}
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
    # Even without a dashboard the scheduler serves its health check, by default on port 8787.
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(threads_per_worker=1, silence_logs=60, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert os.getpid() not in client.run(os.getpid).values()
        check_that_only_the_deadly_point_is_lost(client, "KilledWorker")


def test_each_size_of_an_operation_has_its_own_best():
    result = sweep(wb.random.bits, {"n": [8, 4096]}, seed=0)
    assert list(result.best_by()["n"]) == [8, 4096]


def test_swept_tensors_are_problems_and_show_by_their_shape():
    result = sweep(double, {"x": [ramp(8), ramp(16)], "tile": [4, 8]})
    best = result.best_by()
    assert list(best["x"]) == ["float32[4, 8]", "float32[4, 16]"]
    assert list(best["tile"]) == [8, 8]


def test_the_text_says_why_a_point_failed_beside_the_best():
    text = repr(sweep(double, {"tile": [4, 0]}, ramp()))
    assert "best: tile=4" in text and "tile=0: ZeroDivisionError" in text


def test_a_list_that_is_cut_says_how_much_is_left_out():
    result = sweep(double, {"columns": range(4, 96, 4)}, lambda columns: ramp(columns, rows=2))
    assert "and 3 more" in repr(result) and "and 3 more" in result._repr_html_()


def test_a_point_that_hangs_or_exits_gets_its_row():
    def kernel(x, fault):
        while fault == "hangs":
            pass
        return sys.exit(0) if fault == "exits" else double(x)

    grid = {"fault": ["hangs", "exits", "none"]}
    table = sweep(kernel, grid, ramp(), 2 * ramp(), timeout=4).table
    assert list(table["error"]) == ["TimeoutError: it was stopped after 4 s", "SystemExit: 0", ""]
    assert list(table["correct"]) == [False, False, True]
    assert list(sweep(kernel, {"fault": ["exits"]}, ramp()).table["error"]) == ["SystemExit: 0"]


def test_several_kernels_are_one_more_axis():
    kernels = {"twice": double, "wrong": lambda x: double(double(x))}
    result = sweep(kernels, {"tile": [4, 8]}, ramp(), lambda x: 2 * x)
    assert list(result.table["correct"]) == [True, True, False, False]
    assert result.best == {"kernel": "twice", "tile": 8}
    with pytest.raises(ValueError, match="as a dict"):
        sweep([double, double], {}, ramp())


def test_points_share_their_inputs_and_the_card_names_a_shape_that_has_no_right_one():
    made = []

    def inputs(columns):
        made.append(columns)
        return ramp(columns)

    result = sweep(double, {"tile": [4, 8], "columns": [8, 10]}, inputs, lambda x: 2 * x)
    assert made == [8, 10]
    assert "columns=10: no point is right" in repr(result)
