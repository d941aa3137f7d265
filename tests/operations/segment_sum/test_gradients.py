"""Values and gradients against torch's `scatter_reduce`, from the built-in and from the export."""

import importlib

import numpy as np
import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import REDUCTIONS
from workbench.cli import main

torch = pytest.importorskip("torch")
SIZE = 6
# The shapes of the values and of the indices, and options. `take` and `initial` are drawn.
CASES = {
    "rows": ((2, 40), (40,), {}),
    "embedding": ((4, 10, 3), (4, 10), {"axis": 0, "ignore_index": 1, "initial": (SIZE, 3)}),
    "trees": ((40,), (3, 40), {"initial": (SIZE,)}),
    "subset": ((3, 40), (3, 40), {"subset": (2, 6)}),
    "graph": ((9, 3), (40,), {"axis": 0, "take": 9, "indices_are_sorted": True}),
    "no points": ((0, 3), (0,), {"axis": 0, "initial": (SIZE, 1)}),
}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    assert main(["export", "segment_sum", str(folder / "differentiable")]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("differentiable.segment_sum")


def drawn(case):
    """Whole values, so that many tie."""
    shape, indexed, options = CASES[case]
    draw, options = np.random.default_rng(0), dict(options)
    indices = np.sort(draw.choice([0, 1, 1, 1, 2, 3, 5, 6, 7], indexed))
    if "take" in options:
        options["take"] = draw.integers(0, options["take"], indexed)
    initial = (
        np.float32(draw.integers(0, 3, options.pop("initial"))) if "initial" in options else None
    )
    return np.float32(draw.integers(-2, 3, shape)), indices, initial, options


def by_torch(op, values, indices, initial, axis=-1, take=None, subset=(0, SIZE), **options):
    indices = torch.asarray(indices)
    if axis == 0:
        values = (values if take is None else values[take]).flatten(0, indices.ndim - 1).T
        indices, initial = indices.flatten(), None if initial is None else initial.T
    values, indices = torch.broadcast_tensors(values, indices)
    spare = 20
    dropped = (indices >= SIZE) | (indices == options.get("ignore_index", -1))
    empty = {"max": -np.inf, "min": np.inf}.get(op, 0.0)
    start = torch.full((*values.shape[:-1], spare + 1), empty)
    if initial is not None:
        start[..., :SIZE] = initial
    name = {"max": "amax", "min": "amin"}.get(op, op)
    bins = start.scatter_reduce(
        -1, indices.masked_fill(dropped, spare), values, name, include_self=initial is not None
    )[..., subset[0] : sum(subset)]
    return bins.T if axis == 0 else bins


def weights_for(result):
    return np.float32(np.random.default_rng(1).standard_normal(tuple(result.shape)))


def with_gradients(reduce, values, initial):
    given = [None if x is None else torch.tensor(x, requires_grad=True) for x in (values, initial)]
    result = reduce(*given)
    result.backward(torch.asarray(weights_for(result)))
    return [result.detach(), *(x.grad for x in given if x is not None)]


def expected_for(op, case):
    values, indices, initial, options = drawn(case)
    return with_gradients(lambda v, i: by_torch(op, v, indices, i, **options), values, initial)


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert tuple(ours.shape) == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def converted(options, array):
    return options | ({"take": array(options["take"])} if "take" in options else {})


@pytest.mark.filterwarnings("error")  # a finding in a backward pass is a warning
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("source", ["emulator", "reference", "export"])
def test_torch_gradients(package, source, op, case):
    values, indices, initial, options = drawn(case)
    chip = {"target": "trn2", "lnc": 2} if len(op + case) % 2 else {"target": "trn1"}

    def reduce(values, initial):
        arguments = values, torch.asarray(indices), SIZE
        keywords = {"initial": initial, **converted(options, torch.asarray), **chip}
        if source == "export":
            return getattr(package, f"segment_{op}")(*arguments, **keywords)
        return REDUCTIONS[op](*arguments, runner=source, **keywords).output

    assert_all_close(with_gradients(reduce, values, initial), expected_for(op, case))


@pytest.mark.parametrize(("op", "case"), [("mean", "embedding"), ("max", "trees")])
def test_the_export_under_jax_grad(package, op, case):
    jax = pytest.importorskip("jax")
    values, indices, initial, options = drawn(case)
    expected, array = expected_for(op, case), jax.numpy.asarray

    def loss(values, initial=None):
        keywords = {"initial": initial, "target": "trn1", **converted(options, array)}
        result = getattr(package, f"segment_{op}")(values, array(indices), SIZE, **keywords)
        return (
            jax.numpy.where(jax.numpy.isinf(result), 0, result) * weights_for(result)
        ).sum(), result

    given = [array(x) for x in (values, initial) if x is not None]
    gradients, result = jax.grad(loss, range(len(given)), has_aux=True)(*given)
    assert_all_close([result, *gradients], expected)


@pytest.mark.parametrize("version", wb.core.platform.capabilities.NKI_VERSIONS)
@pytest.mark.filterwarnings("error")
def test_narrow_wide_rows_in_a_model_that_updates_its_result_in_place(version):
    table = torch.ones(3, 2100, dtype=torch.bfloat16, requires_grad=True)
    options = {"axis": 0, "nki_version": version, "dtype": torch.bfloat16}
    wb.reduce.segment_sum(table, [1, 1, 9], 2, **options).output.mul_(3).sum().backward()
    assert table.grad.dtype == torch.bfloat16
    assert table.grad.unique(dim=1).tolist() == [[3], [3], [0]]


@pytest.mark.parametrize("source", ["built-in", "export"])
def test_indices_may_be_overwritten_before_the_backward_pass(package, source):
    values, indices = torch.ones(2, requires_grad=True), torch.tensor([0, 1])
    reduce = package.segment_sum if source == "export" else wb.reduce.segment_sum
    sums = reduce(values, indices, 2, target="trn1")
    indices.fill_(1)
    getattr(sums, "output", sums)[0].backward()
    assert values.grad.tolist() == [1, 0]


def test_the_export_reads_no_values_under_jax_jit(package, monkeypatch):
    jax, launch_for = pytest.importorskip("jax"), package.host.standalone.launch_for

    def traceable(target, kernel, *arguments):
        """As on a device, the kernel is an opaque call."""
        arrays = {at: x for at, x in enumerate(arguments) if isinstance(x, jax.Array)}

        def run(arrays):
            filled = [
                np.asarray(arrays[at]) if at in arrays else x for at, x in enumerate(arguments)
            ]
            return launch_for(target, kernel, *filled)

        like = run({at: np.zeros(x.shape, x.dtype) for at, x in arrays.items()})
        return jax.pure_callback(run, like, arrays)

    @jax.jit
    @jax.value_and_grad
    def loss(nodes, targets, sources):
        options = {"axis": 0, "take": sources, "indices_are_sorted": True, "target": "trn1"}
        return package.segment_sum(nodes, targets, 2, package.Presorted(128, 128), **options).sum()

    monkeypatch.setattr(package.host.standalone, "launch_for", traceable)
    nodes, sources = np.float32([[1], [10]]), np.int32([1, 1, 0])
    total, gradient = loss(nodes, np.int32([0, 0, 1]), sources)
    assert (total, gradient.tolist()) == (21, [[1], [2]])
    assert np.isnan(loss(nodes, np.int32([1, 0, 1]), sources)[0])


def test_a_rounded_maximum_still_finds_its_term():
    values = torch.tensor([1.001, 1.002], requires_grad=True)
    wb.reduce.segment_max(values, [0, 0], 1, dtype="bfloat16").output.sum().backward()
    assert values.grad.tolist() == [0, 1]


def test_without_a_gradient_the_output_is_an_array():
    values = torch.ones(2, requires_grad=True)
    assert isinstance(wb.reduce.segment_sum(values.detach(), [0, 0], 1).output, np.ndarray)
    with torch.no_grad():
        assert isinstance(wb.reduce.segment_sum(values, [0, 0], 1).output, np.ndarray)
    with pytest.raises(TypeError, match="scalar weight has no gradient"):
        wb.reduce.segment_sum(values[0], [0, 0], 1)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_the_export_counts_indices_of_any_type(package, library, dtype):
    array, indices = pytest.importorskip(library).asarray, np.array([0, 44, 44, 255], dtype)
    counts = package.segment_sum(1, array(indices), 300, ignore_index=300, target="trn1")
    assert str(counts.dtype).endswith("int32")
    np.testing.assert_array_equal(counts, np.bincount(indices, minlength=300))
    halves = package.segment_sum(0.5, array(indices), 45, subset=(43, 3), target="trn1")
    assert halves.tolist() == [0, 1, 0]


def test_the_export_never_wraps_a_large_index(package):
    indices = torch.tensor([1, 2**32 + 1, 2**62, -100])
    assert package.segment_sum(1, indices, 2, ignore_index=-100, target="trn1").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("indices", "options", "message"),
    [
        ([0, -1], {}, "may not be negative"),
        ([1, 0], {"indices_are_sorted": True}, "less than the one before"),
        ([0, 1], {"take": np.array([0, 2])}, "values has 2 points"),
    ],
)
def test_the_export_refuses_what_the_built_in_does(package, monkeypatch, indices, options, message):
    arguments = np.ones(2, np.float32), np.array(indices), 2
    for reduce in (package.segment_sum, wb.reduce.segment_sum):
        with pytest.raises(ValueError, match=message):
            reduce(*arguments, target="trn1", **options)
    monkeypatch.setattr(package.host.request, "is_on_host", lambda array: False)
    assert np.isnan(package.segment_sum(*arguments, target="trn1", **options)).all()
