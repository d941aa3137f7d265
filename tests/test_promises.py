"""What a release's manual shows keeps working, or the changelog says how to upgrade."""

import json
import re
from pathlib import Path

import pytest

from tests.public_surface import surface

ROOT = Path(__file__).parents[1]
RELEASES = sorted((ROOT / "tests" / "fixtures").glob("public-surface-*.json"))


def is_kept(released, today):
    by_position = [parameter for parameter in released if parameter[0] not in ":*"]
    added = set(today) - set(released)
    return (
        today[: len(by_position)] == by_position
        and set(released) <= set(today)
        and all("=" in parameter or parameter[0] == "*" for parameter in added)
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_documented_name_takes_the_arguments_that_it_took(release):
    today, changelog = surface(), (ROOT / "CHANGELOG.md").read_text()
    for name, released in json.loads(release.read_text()).items():
        if name not in today or not is_kept(released, today[name]):
            assert re.search(rf"`{name.replace('workbench.', 'wb.')}\b", changelog), name
