import numpy as np
import pytest
from matplotlib.patches import Circle, FancyArrowPatch

import workbench as wb
from workbench.fabric import Mesh, Ring, Torus, all_reduce


def count(axes, kind):
    return sum(isinstance(patch, kind) for patch in axes.patches)


def test_each_topology_shows_its_chips_and_links():
    picture = wb.plot.topology(Mesh(3, 2), Torus(2, 3), Ring(1))
    assert [count(axes, Circle) for axes in picture.axes] == [6, 6, 1]
    # The torus has the mesh's seven links, and five more that are drawn as two stubs each.
    assert [len(axes.lines) for axes in picture.axes] == [7, 17, 0]
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_a_result_shows_its_traffic_and_a_card():
    result = all_reduce(np.ones((6, 4096)), Mesh(3, 2), algorithm="ring")
    [axes] = wb.plot.topology(result).axes
    assert count(axes, FancyArrowPatch) == 6
    assert "modelled" in axes.get_title()
    assert "Mesh(3, 2)" in result._repr_html_()
    assert repr(result).endswith("ns modelled, 60 messages")


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(TypeError, match="Ring, Torus, Mesh"):
        wb.plot.topology("torus")
    with pytest.raises(ValueError, match="up to 1,024 chips"):
        wb.plot.topology(Torus(100, 100))
