import pytest

from tests.browser import CHROMIUM, command, lab_server, loopback_page, open_notebook

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH"),
]

ODD_NAME = "<img id=injected src=x> $a$ b"
ODD_CELL = f"""\
odd = wb.run(scale_and_add, x, y)
odd.kernel = {ODD_NAME!r}
odd
"""


def picture_changes(widget, action):
    from playwright.sync_api import expect

    image = widget.locator("img.widget-image")
    image.scroll_into_view_if_needed()
    address, pixels = image.get_attribute("src"), image.screenshot()
    action()
    expect(image).not_to_have_attribute("src", address, timeout=60_000)
    image.evaluate("image => image.decode()")
    return image.screenshot() != pixels


def test_the_tour_runs_in_jupyterlab_and_its_widgets_redraw(tmp_path):
    from playwright.sync_api import expect

    with lab_server(tmp_path) as server, loopback_page() as page:
        open_notebook(page, server, "00-tour.ipynb")
        command(page, "notebook:clear-all-cell-outputs")
        command(page, "notebook:run-all-cells")
        expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
        expect(page.locator(".jp-OutputArea-output", has_text="values match")).not_to_have_count(0)

        stepper = page.locator(".jp-OutputArea-output", has_text="Same line")
        assert picture_changes(
            stepper, stepper.get_by_role("button", name="Next", exact=True).click
        )
        expect(stepper).to_contain_text("dma_copy")
        assert picture_changes(stepper, lambda: stepper.get_by_role("slider").press("ArrowRight"))

        explorer = page.locator(".jp-OutputArea-output", has=page.get_by_text("tile", exact=True))
        explorer = explorer.filter(has=page.get_by_role("slider"), has_not_text="Same line")
        assert picture_changes(explorer, lambda: explorer.get_by_role("slider").press("ArrowRight"))

        command(page, "notebook:insert-cell-below")
        command(page, "notebook:replace-selection", text=ODD_CELL)
        command(page, "notebook:run-cell")
        expect(page.locator(".jp-OutputArea-output b", has_text=ODD_NAME)).to_have_count(1)
        expect(page.locator("#injected")).to_have_count(0)
