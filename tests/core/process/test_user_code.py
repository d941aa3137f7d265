import functools

from workbench.core.process.user_code import functions_used
from workbench.emulator.frontends.table import api_of

import neuronxcc.nki.language
import nki.language as nl


def far(x):
    return nl.load(x)


@functools.cache
def near(x):
    return far(x)


class Stage:
    def used(self, x):
        return neuronxcc.nki.language.load(x)

    def unused(self):
        return near(0)


def test_the_nearest_come_first_and_libraries_are_not_entered():
    def kernel(x):
        return near(x), functools.reduce(max, x), kernel

    assert [function.__name__ for function in functions_used([kernel])] == ["kernel", "near", "far"]


def test_a_method_counts_only_if_it_is_named_and_can_tell_the_api():
    def kernel(x):
        return Stage().used(x)

    assert list(functions_used([kernel])) == [kernel, Stage.used]
    assert api_of(kernel).package == "neuronxcc.nki"
    assert api_of(near).package == "nki"
