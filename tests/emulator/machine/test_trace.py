"""What the trace keeps of each call: its operands, its callers and the loops around it."""

import inspect
import json
import linecache

import numpy as np
import pytest

import workbench as wb
from workbench.core.platform.environment import Settings
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import TARGETS
from workbench.core.trace import TENSOR
from workbench.emulator.frontends.nki.front_end import NkiFrontEnd
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.execution import execute, new_trace
from workbench.kernels.rng.multiply import mulhilo32

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

X = np.ones((4, 4), np.float32)


def text_of(stack):
    return [linecache.getline(file, line).strip() for file, line in stack]


# These have other parameters than the instructions that they issue.
WRAPPERS = ("scalar_load", "scalar_alu", "all_gather_v_trigger", "all_to_all_v_trigger")


@pytest.mark.parametrize("op", [op for op in OPS if op not in WRAPPERS])
def test_every_parameter_of_every_instruction_reaches_the_trace(op):
    """The instruction's own rules would refuse numbers for tiles, so `issue` is called for it."""
    function = getattr(nisa, op, None) or getattr(ncc, op)
    names = [name for name in inspect.signature(function).parameters if name != "name"]
    given = {name: 100 + place for place, name in enumerate(names)}

    class Issued(Exception):
        pass

    def issue_at_once(call, *args, original=Call.__init__):
        original(call, *args)
        call.stack = ((__file__, 1),)
        call.issue("sync", (), ())
        raise Issued

    def kernel():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Call, "__init__", issue_at_once)
            for by_position in (0, 1):
                with pytest.raises(Issued):
                    values = list(given.items())
                    function(*[v for _, v in values[:by_position]], **dict(values[by_position:]))

    options = Settings("emulator", TARGETS["trn3"], 1, "0.7")
    trace = new_trace(kernel, options)
    execute(kernel, (), {}, options, trace, NkiFrontEnd())
    assert [instruction.attrs for instruction in trace] == [given, given]


def test_operands_are_json_values_with_their_defaults():
    def kernel(x):
        tile = nl.load(x)
        nisa.tensor_scalar(tile, tile, nl.subtract, np.float32(1), reverse0=True)
        nisa.tensor_scalar(tile, tile, nl.maximum, -np.inf, engine=nisa.engine.vector)

    _, first, second = (instruction.attrs for instruction in wb.run(kernel, X).trace)
    expected = {"data": TENSOR, "op0": "subtract", "operand0": 1.0, "reverse0": True, "op1": None}
    assert first.items() >= expected.items()
    assert (second["reverse0"], second["operand0"], second["engine"]) == (False, "-inf", "vector")
    assert json.loads(json.dumps(second, allow_nan=False))["op0"] == "maximum"


def store(dst, tile):
    nisa.dma_copy(dst, tile)


def two_faults(x):
    out = nl.ndarray((2, 4, 4), nl.float32, nl.shared_hbm)
    store(out[0], nl.ndarray((4, 4), nl.float32))
    store(out[1], nl.ndarray((4, 4), nl.float32))
    return out


def test_two_faults_through_one_helper_are_two_findings():
    run = wb.run(two_faults, X)
    assert [text_of(finding.stack)[1][:12] for finding in run.findings] == [
        "store(out[0]",
        "store(out[1]",
    ]
    assert [finding.stack for finding in run.findings] == [step.stack for step in run.trace]
    assert f"called from test_trace.py:{run.trace[0].stack[1][1]}" in repr(run.findings[0])


def test_our_device_code_shows_only_where_no_kernel_of_the_users_calls_it():
    def kernel(words):
        return mulhilo32(words, words, "limbs", 11)

    words = np.ones((1, 128, 4), np.uint32)
    assert {file for step in wb.run(kernel, words).trace for file, _ in step.stack} == {__file__}
    assert all(
        "kernels" in step.file for step in wb.run(mulhilo32, words, words, "limbs", 11).trace
    )


def test_the_trace_knows_where_device_loops_begin_and_end():
    def kernel(x):
        tile = nl.load(x)

        def inner(j):
            nisa.memset(tile, 0.0)

        def outer(i):
            nl.fori_loop(0, 2, inner)

        nl.fori_loop(0, 2, outer)
        nl.fori_loop(0, 0, inner)
        nisa.memset(tile, 1.0)

    trace = wb.run(kernel, X).trace
    assert [(loop.start, loop.end, loop.iterations) for loop in trace.loops] == [
        (1, 5, 2),
        (1, 3, 2),
        (3, 5, 2),
        (5, 5, 0),
    ]
    assert [step.loops for step in (trace[0], trace[4], trace[5])] == [(), ((0, 1), (2, 1)), ()]


def test_a_while_statement_on_a_register_is_a_device_loop():
    def kernel(x):
        going = nisa.register_alloc(1)
        while going:
            nisa.register_move(going, 0)
        nl.load(x)

    trace = wb.run(kernel, X, nki_version="0.3").trace
    assert [(loop.kind, loop.iterations) for loop in trace.loops] == [("while", 1)]
    assert [step.loops for step in trace] == [((0, 0),), ()]


def test_a_call_over_several_lines_is_shown_whole():
    def kernel(x):
        nl.load(
            x,
        )

    trace = wb.run(kernel, X).trace
    assert trace.source_line(trace[0].file, trace[0].line) == "nl.load(x)"


def test_a_name_by_position_or_keyword_labels_every_iteration():
    def kernel(x):
        tile = nl.load(x)

        def body(_):
            nisa.reciprocal(tile, tile, "placed")
            nisa.reciprocal(tile, tile, name="spelt")

        nl.fori_loop(0, 2, body)

    names = [step.name for step in wb.run(kernel, X).trace if step.op == "reciprocal"]
    assert names == ["placed", "spelt"] * 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: nisa.reciprocal(t, t, "a", "b"), "too many positional"),
        (lambda t: nisa.reciprocal(t, t, "a", name="b"), "multiple values"),
        (lambda t: nisa.reciprocal(t, t, dst=t), "multiple values"),
        (lambda t: nisa.scalar_store(t, 1, name="a"), "unknown keyword 'name'"),
    ],
)
def test_no_argument_of_an_instruction_is_dropped(call, words):
    with pytest.raises(TypeError, match=words):
        wb.run(lambda x: call(nl.load(x)), X)
