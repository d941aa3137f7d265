"""Cells of the shipped notebooks, operated in JupyterLab. All share one server and one kernel."""

import re

import nbformat
import pytest

from tests.browser import (
    CHROMIUM,
    command,
    lab_server,
    loopback_page,
    open_notebook,
    run_cells,
    wait_for_the_kernel,
)
from workbench.display.bundled_notebooks import bundled_notebooks

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH"),
]

NOTEBOOK = "00-tour.ipynb"
WIDTH = 900  # of the window, with the file browser open
ODD_NAME = "<img id=injected src=x> $a$ b"
PIXELS = """images => Promise.all(images.map(async image => {
    await image.decode();
    const size = {width: image.naturalWidth, height: image.naturalHeight};
    const canvas = Object.assign(document.createElement("canvas"), size);
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}))"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def server(home):
    with lab_server(home) as started:
        yield started


@pytest.fixture(scope="module")
def page(server):
    with loopback_page(WIDTH) as opened:
        open_notebook(opened, server, NOTEBOOK)
        yield opened


def run_shipped(page, number, *holding, parameters="", then=()):
    """Run a notebook's parameters, its imports, and the cells that hold one of these texts."""
    (path,) = (path for path in bundled_notebooks() if path.name.startswith(number))
    cells = [c.source for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
    assert all(any(text in cell for cell in cells) for text in holding)
    chosen = [cell for cell in cells[2:] if any(text in cell for text in holding)]
    run_cells(page, ["%reset -f", cells[0], parameters, cells[1], *chosen, *then])


def output(page, text):
    return page.locator(".jp-OutputArea-output", has_text=text)


def press(widget, label):
    widget.get_by_role("button", name=label, exact=True).click()


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def picture_changes(widget, action):
    image = widget.locator("img.widget-image").last
    image.scroll_into_view_if_needed()
    address, pixels = image.get_attribute("src"), image.screenshot()
    action()
    expect(image).not_to_have_attribute("src", address)
    image.evaluate("image => image.decode()")
    return image.screenshot() != pixels


def test_the_tour_s_stepper_moves_and_fits_a_narrow_window(page):
    odd = f"odd = wb.run(scale_and_add, x, y)\nodd.kernel = {ODD_NAME!r}\nodd"
    run_shipped(page, "00", "def scale_and_add", "wb.step", parameters="columns = 600", then=[odd])
    expect(output(page, "values match")).to_have_count(1)
    expect(output(page, ODD_NAME)).to_have_count(1)
    expect(page.locator("#injected")).to_have_count(0)

    stepper = output(page, "Same line")
    assert picture_changes(stepper, lambda: press(stepper, "Next"))
    expect(stepper).to_contain_text("dma_copy")
    overflowing = """stepper => [stepper, ...stepper.querySelectorAll(".widget-html *")]
        .filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1).length"""
    assert stepper.evaluate(overflowing) == 0


def test_the_multiply_takes_typed_operands_and_steps_to_a_finding(page):
    run_shipped(page, "01", "a, b = 0x", '"limbs16", target', "wb.plot.explore")
    widget = output(page, "limb bits")
    assert picture_changes(widget, lambda: widget.get_by_role("slider").press("ArrowRight"))
    assert picture_changes(widget, lambda: enter(widget.get_by_role("textbox").first, "DEADBEEF"))
    expect(widget).to_contain_text("3,735,928,559 x")
    enter(widget.get_by_role("textbox").last, "a dozen")
    expect(widget).to_contain_text(re.compile("no picture.*a dozen"))
    expect(widget.locator("img")).to_have_count(0)

    stepper = output(page, "Same line")
    press(stepper, "Next finding")
    expect(stepper).to_contain_text("inexact-integer")


def test_the_distributions_start_from_the_parameters_and_save_the_last_verdict(page, home):
    run_shipped(page, "03", "def examine", parameters="seed, n, rounds = 2**64 - 1, 1001, 10")
    widget = page.locator(".jp-OutputArea-output", has=page.get_by_role("slider"))
    expect(widget).to_contain_text("1,001")
    widget.get_by_role("slider").press("Home")
    expect(widget).to_contain_text(re.compile("rejected", re.IGNORECASE))
    wait_for_the_kernel(page)
    command(page, "docmanager:save")
    (still,) = nbformat.read(home / "notebooks" / NOTEBOOK, as_version=4).cells[-1].outputs
    assert f"seed = {2**64 - 1}, n = 1001, rounds = 1\n" in still.data["text/plain"]
    assert "rejected" in still.data["text/html"].lower()


def test_the_timeline_fits_900_pixels_and_zooms_pans_and_names_a_bar_there(page):
    page.mouse.move(0, 0)  # or it might rest on a bar already
    run_shipped(page, "00", "def scale_and_add", "wb.plot.explore")
    widget = output(page, "Zoom in")
    assert picture_changes(widget, lambda: widget.get_by_role("slider").press("ArrowLeft"))
    image = widget.locator("img")
    box, column = image.bounding_box(), widget.bounding_box()
    expect(page.locator("#filebrowser")).to_be_visible()
    assert box["x"] + box["width"] <= column["x"] + column["width"] <= WIDTH
    assert box["width"] > 0.7 * image.evaluate("image => image.naturalWidth")
    x, y = box["x"] + box["width"] * 0.45, box["y"] + box["height"] * 0.73  # on DMA, the last lane

    def start_of_bar_at(across):
        page.mouse.move(across, y)
        wait_for_the_kernel(page)
        return float(re.search(r"from ([\d.]+) us", widget.inner_text())[1])

    left, right = start_of_bar_at(x), start_of_bar_at(x + 90)
    expect(widget).to_contain_text(re.compile(r"source.*:\d+ .*nl\..*why not sooner"))
    page.mouse.dblclick(x + 90, y)
    wait_for_the_kernel(page)
    assert left < start_of_bar_at(x) < right
    page.mouse.down()
    page.mouse.move(x - 130, y, steps=3)
    page.mouse.up()
    wait_for_the_kernel(page)
    assert start_of_bar_at(x) > right


def test_a_nan_is_traced_in_the_card_and_in_the_stepper(page):
    needed = "def softmax_numpy", "def draft", "wb.step"
    run_shipped(page, "11", *needed, parameters="rows, columns = 128, 64")
    expect(output(page, "wrong")).to_contain_text(re.compile(r"cell\[\d+\]:11: non-finite .*exp"))
    stepper = output(page, "Same line")
    assert picture_changes(stepper, lambda: press(stepper, "Next NaN or inf"))
    expect(stepper.locator("b")).to_have_text("activation(exp)")
    stepper.get_by_label("draw the tiles").uncheck()
    expect(stepper.locator("img")).to_have_count(0)
    stepper.get_by_role("button", name="What wrote tile[").click()
    expect(stepper.locator("b")).to_have_text("dma_copy")


def test_stop_leaves_no_old_picture(page, home):
    slow = """
import pathlib, time, workbench as wb
def draw(seconds):
    if seconds:
        pathlib.Path("drawing").touch()
    for _ in range(10 * seconds):
        time.sleep(0.1)
    return wb.plot.figure("nothing")[0]
wb.plot.explore(draw, seconds=[0, 50])"""
    run_cells(page, [slow])
    widget = page.locator(".jp-OutputArea-output")
    widget.locator("select").select_option("50")
    while not (home / "notebooks/drawing").exists():
        page.wait_for_timeout(50)
    command(page, "kernelmenu:interrupt")
    expect(widget).to_contain_text("Stopped")
    expect(widget.locator("img")).to_have_count(0)


def test_a_sweep_and_changed_widgets_reopen_as_they_were_on_screen(page, server, home):
    needed = "def scale_and_add", "wb.step", "wb.plot.explore"
    alone = "wb.plot.timeline(wb.estimate(scale_and_add, x, y))"
    sweep = "wb.sweep(scale_and_add, {'tile': [256, 512]}, [x, y], 2 * x + y)"
    run_shipped(page, "00", *needed, parameters="columns = 600", then=[alone, sweep])
    expect(page.get_by_role("button", name="Zoom in")).to_have_count(2)
    stepper, explorer = output(page, "Same line"), output(page, "Zoom in").first
    assert picture_changes(stepper, lambda: press(stepper, "Next"))
    assert picture_changes(explorer, lambda: explorer.get_by_role("slider").press("Home"))
    assert picture_changes(explorer, lambda: press(explorer, "Zoom in"))
    pictures = page.locator(".jp-OutputArea-output img")
    on_screen = pictures.evaluate_all(PIXELS)
    # What one save with "Save Widget State Automatically" leaves behind.
    stale = {"application/vnd.jupyter.widget-state+json": {"state": {}, "version_major": 2}}
    page.evaluate("old => jupyterapp.shell.currentWidget.model.setMetadata('widgets', old)", stale)
    wait_for_the_kernel(page)
    command(page, "docmanager:save")
    saved = (home / "notebooks" / NOTEBOOK).read_text()
    assert len(saved) < 200_000
    assert "widget-view" not in saved

    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    open_notebook(page, server, NOTEBOOK)
    expect(pictures).to_have_count(3)
    assert pictures.evaluate_all(PIXELS) == on_screen
    for words in ("tile = 64", "instruction = 3", "2 points"):
        expect(output(page, words)).to_have_count(1)
    expect(page.get_by_text(re.compile("model not found|Loading widget|point/s"))).to_have_count(0)
