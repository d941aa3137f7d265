"""The enumerations and target queries of `nki.isa`, which are also `nki.isa.constants`."""

from enum import EnumType

from workbench.emulator.machine import call, objects
from workbench.emulator.machine.cores import current_target

_ENUMS = {name: kind for name, kind in vars(objects).items() if isinstance(kind, EnumType)}
_ENGINES = ("tensor", "vector", "scalar", "gpsimd", "unknown")
_NAMES = {
    **{name: kind for name, kind in _ENUMS.items() if name.islower()},
    **{f"{name}_engine": objects.engine[name] for name in _ENGINES},
    "NkiInstruction": call.NkiInstruction,
}
globals().update(_NAMES)

__all__ = ["NkiValidationError", "get_nc_sub_version", "get_nc_version"]
__all__ += list(_NAMES)


class NkiValidationError(Exception):
    """AWS's class for a broken hardware rule. The emulator reports most as findings instead."""


def get_nc_version() -> objects.nc_version:
    """The target's generation. Generations compare by age."""
    return objects.nc_version(current_target().generation)


def get_nc_sub_version() -> int:
    """The silicon revision within a generation: every target here is the first, 0."""
    return 0
