"""The table of instructions against the emulator's own."""

import inspect

import pytest

from workbench.core.platform.ops import OPS

import nki.collectives as ncc
import nki.isa as nisa

# These only make or read a value while the kernel is traced.
ISSUE_NOTHING = {"get_nc_sub_version", "get_nc_version", "register_alloc"}


def test_every_instruction_of_the_emulator_has_a_descriptor():
    functions = {n for n, value in vars(nisa).items() if inspect.isfunction(value) and n[0] != "_"}
    collectives = {name for name, op in OPS.items() if op.kind == "collective"}
    collectives |= {"all_gather_v_prepare", "all_to_all_v_prepare"}
    assert functions - ISSUE_NOTHING == set(OPS) - collectives
    assert collectives <= set(vars(ncc))


@pytest.mark.parametrize("name", OPS)
def test_every_instruction_has_a_cost(name):
    op = OPS[name]
    assert (op.kind == "compute") == bool(op.rate or op.gpsimd_rate)
    assert (op.kind == "collective") == bool(op.traffic)
