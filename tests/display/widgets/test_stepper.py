import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import count_up, double, gather, ramp

import nki.language as nl


def test_each_step_has_the_values_from_before_and_after_it():
    x = ramp()
    stepper = wb.step(double, x, at=4)
    np.testing.assert_array_equal(stepper.read[0], x[:, 4:])
    np.testing.assert_array_equal(stepper.written[0], 2 * x[:, 4:])
    np.testing.assert_array_equal(stepper.run.output, 2 * x)
    marked = next(line for line in stepper.card.value.split("<div") if "&gt; " in line)
    assert "nisa.tensor_scalar(part, part" in marked


def test_buttons_move_and_redraw():
    stepper = wb.step(double, ramp())
    first = stepper.image.value
    visited = []
    for label in ("Back", "Next", "Same line", "Same line", "Back"):
        stepper.buttons[label].click()
        visited.append(stepper.position)
    assert visited == [0, 1, 4, 4, 3]
    assert stepper.image.value != first
    assert stepper.buttons["Next finding"].disabled


def test_next_finding_goes_to_the_instruction_at_fault():
    x = np.ones((2, 8), np.int32)
    x[0, 5] = 2**24 + 1
    stepper = wb.step(double, x)
    stepper.buttons["Next finding"].click()
    assert stepper.position == 4
    assert "inexact-integer" in stepper.card.value


def test_a_finding_on_a_line_without_instructions_can_be_reached():
    stepper = wb.step(double, ramp(10))
    stepper.buttons["Next finding"].click()
    assert "unwritten-output" in stepper.card.value


def test_integers_show_as_hex_from_the_chosen_place():
    stepper = wb.step(double, -ramp(dtype=np.int32))
    stepper.controls["partition"].value = 1
    assert "0xfffffff8  0xfffffff7" in stepper.card.value
    bits = stepper.image.value
    stepper.controls["integers"].value = "heat map"
    assert stepper.image.value != bits


def test_the_saved_output_holds_a_picture():
    bundle, _ = wb.step(double, ramp())._repr_mimebundle_()
    assert "data:image/png;base64,iVBOR" in bundle["text/html"]
    assert "instruction 0 of 0 to 5" in bundle["text/plain"]


def test_any_step_can_be_reached_in_bounded_memory():
    x, limit = np.zeros((128, 128), np.float32), 2**20
    stepper = wb.step(count_up, x, 400, max_recorded_bytes=limit)
    x[:] = -1  # a replay must not see this
    for position in (399, 7, 200):
        stepper.position = position
        assert (stepper.written[0] == position).all()
        assert stepper.recorded_bytes <= limit
    assert (x == -1).all()


def test_recording_holds_far_less_than_all_the_values():
    from workbench.studies.recording import Recording

    x = np.zeros((128, 512), np.float32)
    tracemalloc.start()
    Recording(count_up, (x, 200), {}, limit=2**22).values(100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 < 200 * x.nbytes


def test_a_tile_too_large_to_keep_is_cut_short():
    x = ramp(4096, rows=16)
    stepper = wb.step(double, x, tile=4096, max_recorded_bytes=2**16)
    kept = stepper.read[0]
    assert 0 < kept.size < x.size
    np.testing.assert_array_equal(kept, x[:, : kept.shape[1]])
    assert stepper.recorded_bytes <= 2**16


def test_a_failing_kernel_opens_where_it_stopped():
    stepper = wb.step(gather, ramp(), np.array([[1], [9]], np.int32))
    assert stepper.run is None
    assert stepper.position == len(stepper.trace) - 1
    assert "out-of-bounds" in stepper.card.value
    stepper.position = 0
    assert stepper.written[0].tolist() == [[1], [9]]


def test_a_python_error_shows_at_its_line():
    def kernel(x):
        nl.load(x)
        assert x.shape[1] == 5, "five columns"

    stepper = wb.step(kernel, ramp())
    assert "AssertionError" in stepper._repr_mimebundle_()[0]["text/plain"]
    marked = [line for line in stepper.card.value.split("<div") if "&gt; " in line]
    assert "assert x.shape[1] == 5" in marked[-1]


def test_it_steps_through_a_built_in_operation():
    stepper = wb.step(wb.random.bits, 8, seed=3, at=-1)
    np.testing.assert_array_equal(stepper.run, wb.random.bits(8, seed=3, runner="reference"))
    assert stepper.position == len(stepper.trace) - 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"at": 6}, ValueError, "from -6 to 5"),
        ({"at": 1.5}, TypeError, "at must be an integer"),
        ({"runner": "hardware"}, ValueError, "'emulator'"),
        ({"max_recorded_bytes": 10}, ValueError, "at least 65536"),
        ({"tile": 16}, ValueError, "nothing to step through"),
        ({"tlie": 4}, TypeError, "tlie"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        wb.step(double, ramp(), **options)


def test_a_run_in_place_of_a_kernel_is_told_what_to_pass():
    with pytest.raises(TypeError, match="takes the kernel and its arguments"):
        wb.step(wb.random.bits(0, seed=0))


def overflows(x):
    tile = nl.load(x)
    grown = nl.exp(tile)
    other = nl.load(x)
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(out, nl.add(other, grown))
    return out


def test_a_nan_is_followed_forwards_and_an_element_backwards():
    x = np.zeros((4, 8), np.float32)
    x[2, 6] = 100
    stepper = wb.step(overflows, x)

    def place():
        return tuple(stepper.controls[name].value for name in ("position", "partition", "column"))

    visited = []
    for _ in range(4):
        stepper.buttons["Next NaN or inf"].click()
        visited.append(place())
    assert visited == [(1, 2, 6), (3, 2, 6), (4, 2, 6), (4, 2, 6)]
    assert "No later instruction" in stepper.note.value

    visited = []
    for operand in (0, 1, 0, 0):
        stepper.writer_buttons[operand].click()
        visited.append(place()[0])
    assert visited == [3, 1, 0, 0]
    assert "No instruction wrote x[2, 6]: it is one of the kernel" in stepper.note.value


def test_values_are_read_without_drawing_until_someone_looks(monkeypatch):
    stepper, x = wb.step(double, ramp()), ramp()
    with monkeypatch.context() as patch:
        patch.delattr("workbench.display.widgets.stepper.draw_tiles")
        np.testing.assert_array_equal(stepper.values(4).written[0], 2 * x[:, 4:])
        stepper.position = 1
        np.testing.assert_array_equal(stepper.read[0], x[:, :4])
        stepper.controls["pictures"].value = False
        stepper.buttons["Next"].click()
        assert "dma_copy" in stepper.card.value
        assert stepper.text.value == ""
    stepper.controls["pictures"].value = True
    stepper.position = 4
    assert "instruction 4 of 0 to 5" in stepper._repr_mimebundle_()[0]["text/plain"]


def test_two_faults_through_one_helper_are_two_stops_with_their_callers():
    def unwritten():
        return nl.exp(nl.ndarray((2, 2), nl.float32, nl.sbuf))

    def kernel(x):
        out = nl.ndarray((2, 2), nl.float32, nl.shared_hbm)
        nl.load(x)
        first = unwritten()
        second = unwritten()  # workbench: allow[uninitialized-read]
        nl.store(out, nl.add(first, second))
        return out

    stepper = wb.step(kernel, ramp())
    for caller, label in (("first =", "warning"), ("second =", "accepted")):
        stepper.buttons["Next finding"].click()
        assert f"{label} uninitialized-read" in stepper.card.value
        assert f"{caller} unwritten()" in stepper.card.value.partition("called from")[2]


def entropy(q):
    out = nl.ndarray((q.shape[0], 1), q.dtype, nl.shared_hbm)
    for row in range(0, q.shape[0], 4):
        t = nl.load(q[row : row + 4])
        terms = nl.multiply(t, nl.log(t))
        nl.store(out[row : row + 4], nl.sum(terms, axis=1, keepdims=True))
    return out


def test_the_buttons_lead_to_the_instruction_and_the_element_of_a_nan():
    x = np.ones((12, 8), np.float32)
    x[9, 5] = 0
    stepper = wb.step(entropy, x)
    stepper.controls["pictures"].value = False
    stepper.buttons["Next finding"].click()
    assert stepper.written[0][1, 5] == -np.inf
    assert (stepper.controls["partition"].value, stepper.controls["column"].value) == (1, 5)
    stepper.buttons["Next finding"].click()
    assert "There is no later finding" in stepper.note.value
    stepper.controls["column"].value = 0
    stepper.position = len(stepper.trace) - 2
    assert stepper.writer_buttons[0].description == "What wrote terms[1, 5]?"


def test_two_tiles_of_an_instruction_never_share_a_name():
    def kernel(q):
        out = nl.ndarray(q.shape, q.dtype, nl.shared_hbm)
        q = nl.load(q)
        nl.store(out, nl.exp(q))
        return out

    stepper = wb.step(kernel, np.ones((2, 2), np.float32))
    names = [[tile.name for tile in stepper._tiles(at)] for at in (0, 2)]
    assert names == [["q", "new q"], [f"sbuf of line {kernel.__code__.co_firstlineno + 3}", "out"]]
