"""`nki.compiler`: configurations, which are checked as AWS checks them and change nothing here."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from workbench.core.platform import capabilities
from workbench.core.platform.installed_sdk import find_sdk
from workbench.core.process.user_code import options_set
from workbench.emulator.isa.constants import NkiValidationError
from workbench.emulator.machine.cores import current_core, require, user_stack
from workbench.emulator.machine.sdk_values import NkiEnum, SdkValue

__all__ = [
    "AddressRotation", "Allocation", "AllocationMode", "CompileConfig", "OptLevel",
    "SchedulingHeuristic", "SpecializationConfig",
]  # fmt: skip

_enum: Any = NkiEnum  # type checkers know this way to make one only of Enum itself
AddressRotation = _enum(
    "AddressRotation", {"AUTO": "auto", "ENABLE": "enable", "DISABLE": "disable"}
)
Allocation = _enum("Allocation", "COLORING LINEAR")
AllocationMode = _enum("AllocationMode", "RING FAST MAX_REUSE")
OptLevel = _enum("OptLevel", "O0 O1 O2")
SchedulingHeuristic = _enum("SchedulingHeuristic", "ASAP CRITICAL_PATH DMA_PREFETCH TRIVIAL")

_MODES = [f"experimental_{memory}allocation_mode" for memory in ("", "sbuf_", "psum_", "hbm_")]
_OF_ALLOCATION = ("prefetch_auto", "split_reused_buffers", *_MODES)
_OF_SCHEDULING = ("engine_balancing", "experimental_scheduling_heuristic")
_KINDS: dict[str, type] = {
    "address_rotation": AddressRotation,
    "allocation": Allocation,
    "opt_level": OptLevel,
    "experimental_scheduling_heuristic": SchedulingHeuristic,
    **dict.fromkeys(_MODES, AllocationMode),
}
_FIRST_OPTIONS = (
    "address_rotation", "barrier_check", "dead_code_elim", "nki_alloc_fallback",
    "non_ssa_legalization", "prefetch_auto",
)  # fmt: skip
_LATER_SWITCHES = (
    "scheduling", "dma_copy_elim", "element_widening", "register_load_reuse", "tensor_copy_elim",
    "remove_overwritten_writes", "remove_unused_instructions", "sbuf_allocation_fallback",
)  # fmt: skip


def _check(config: Any) -> None:
    for name, kind in _KINDS.items():
        if not isinstance(value := getattr(config, name), kind | None):
            raise TypeError(f"{name} must be an nki.compiler.{kind.__name__}, not {value!r}")
    if config.scheduling and config.allocation is not Allocation.LINEAR:
        raise ValueError("scheduling=True needs allocation=Allocation.LINEAR")
    for name in [name for name, value in vars(config).items() if value]:
        if name in _OF_ALLOCATION and config.allocation is Allocation.COLORING:
            raise ValueError(f"{name} does nothing with Allocation.COLORING: use LINEAR")
        if name in _OF_SCHEDULING and not config.scheduling:
            raise ValueError(f"{name} does nothing without scheduling=True")


def _new_config(kind: Any, **options: Any) -> Any:
    """One with a later release's options, or their values, can be made only by that release."""
    later = [value.sdk_name for value in options.values() if isinstance(value, SdkValue)]
    unknown = sorted(options.keys() - kind.__dataclass_fields__.keys())
    if unknown and (sdk := find_sdk()) and sdk.is_newer:
        later += [f"{kind.__name__}'s {name}" for name in unknown]
    return SdkValue(later[0], kind, **options) if later else object.__new__(kind)


def _config(name: str, defaults: dict[str, Any], **methods: Any) -> Any:
    fields = [(option, Any, default) for option, default in defaults.items()]
    members = {"__module__": __name__, "__new__": _new_config, **methods}
    return make_dataclass(name, fields, namespace=members, frozen=True, kw_only=True)


# None leaves an option to the compiler.
_OPTIONS = (*_FIRST_OPTIONS, *_LATER_SWITCHES, *_OF_ALLOCATION, *_OF_SCHEDULING, *_KINDS)
_STATED = {"address_rotation": AddressRotation.AUTO, "nki_alloc_fallback": True}
_STATED["opt_level"] = OptLevel.O1
CompileConfig = _config("CompileConfig", dict.fromkeys(_OPTIONS) | _STATED, __post_init__=_check)
SpecializationConfig = _config("SpecializationConfig", {"allow_nested_config_override": False})


CONFIGS = {
    "compile_config": "CompileConfig",
    "specialization_config": "SpecializationConfig",
}


def configurations(*configs: Any) -> dict[str, Any]:
    """Those of `CONFIGS` that were given, by their keyword."""
    given = {name: c for name, c in zip(CONFIGS, configs, strict=True) if c is not None}
    for name, config in given.items():
        if type(config).__name__ not in (kind := CONFIGS[name], "SdkValue"):
            raise TypeError(f"{name} must be an nki.compiler.{kind}, not {config!r}")
    return given


def check_version(options: Mapping[str, Any]) -> None:
    for name in options.keys() & CONFIGS:
        require(capabilities.CONFIGURATIONS, name)
        if isinstance(config := options[name], SdkValue):
            config.refuse_use()
        if type(config) is CompileConfig and (later := options_set(config).keys() - _FIRST_OPTIONS):
            require(capabilities.OWN_ALLOCATION, f"CompileConfig's {min(later)}")


def check_nested(kernel: str, options: Mapping[str, Any]) -> None:
    """The outermost kernel's configuration applies to all that it calls."""
    outer = current_core().settings.kernel_options
    if (config := options.get("compile_config")) in (
        None,
        outer.get("compile_config", CompileConfig()),
    ):
        return
    problem = f"{kernel} is called from a kernel with another configuration than its {config}"
    choices = (given.get("specialization_config") for given in (outer, options))
    if not any(getattr(choice, "allow_nested_config_override", False) for choice in choices):
        raise NkiValidationError(f"{problem}. Give both the same, or allow_nested_config_override")
    warnings.warn_explicit(f"{problem}, which is ignored", UserWarning, *user_stack()[0])
