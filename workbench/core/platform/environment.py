"""A launch's settings, and the one reader of the environment that gives their defaults.

Where a function takes `env`, that stands in for `os.environ`.
"""

import argparse
import contextlib
import functools
import glob
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.arguments import one_of
from workbench.core.platform.targets import GIB, Target, find_target

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
FLAGS_VARIABLE = "NEURON_CC_FLAGS"
LNC_FLAGS = ("--lnc", "-lnc", "--logical-nc-config", "--logical_nc_config")
MAX_INSTRUCTIONS_VARIABLE = "WORKBENCH_MAX_INSTRUCTIONS"
MAX_BYTES_VARIABLE = "WORKBENCH_MAX_BYTES"
MAX_PYTHON_SECONDS_VARIABLE = "WORKBENCH_MAX_PYTHON_SECONDS"
CALIBRATION_VARIABLE = "WORKBENCH_CALIBRATION"
TIMEOUT_VARIABLE = "WORKBENCH_TIMEOUT"
EXEC_VARIABLE = "WORKBENCH_EXEC"  # set for the processes under `workbench exec`

DEVICE_FILES = "/dev/neuron[0-9]*"
DEVICE_FOLDER = "/sys/devices/virtual/neuron_device"

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

Environment = Mapping[str, Any]


def variable(name: str, env: Environment | None = None) -> str | None:
    """None if it is unset or blank."""
    value = (os.environ if env is None else env).get(name)
    return None if value is None else str(value).strip() or None


def switch(name: str, default: bool = False) -> bool:
    """An environment variable that is on or off."""
    value = variable(name)
    if value is not None and value.lower() not in _ON + _OFF:
        raise ValueError(f"{name} must be 1 or 0, not {value!r}")
    return default if value is None else value.lower() in _ON


def _limit(name: str, default: int, kind: Callable[[float], Any] = int) -> Any:
    text = variable(name)
    with contextlib.suppress(ValueError, OverflowError):
        if (limit := kind(float(text or default))) > 0:
            return limit
    raise ValueError(f"{name} must be a positive number, not {text!r}")


def max_bytes() -> int:
    """The most memory that one run's tensors may hold at once."""
    return _limit(MAX_BYTES_VARIABLE, 4 * GIB)


def max_instructions() -> int:
    return _limit(MAX_INSTRUCTIONS_VARIABLE, 1_000_000)


def max_python_seconds() -> int:
    return _limit(MAX_PYTHON_SECONDS_VARIABLE, 10)


def timeout_seconds() -> float:
    """For all of the SDK's programs in one run."""
    return _limit(TIMEOUT_VARIABLE, 1800, float)


def _flag_words(flags: str) -> list[str]:
    """A value of NEURON_CC_FLAGS as a shell splits it. Raises ValueError at an unclosed quote."""
    text = flags.replace("\\\r\n", " ").replace("\\\n", " ").strip()
    try:
        words = shlex.split(text)
        # An env file keeps the quotes around the whole value, which a shell would have removed.
        return shlex.split(words[0]) if len(words) == 1 and text[0] in "'\"" else words
    except ValueError as error:
        raise ValueError(f"{FLAGS_VARIABLE} is {flags!r}, which has {str(error).lower()}") from None


class Flag(NamedTuple):
    name: str
    value: str  # empty if it has none

    def __str__(self) -> str:
        return f"{self.name}={self.value}" if self.value else self.name


def split_flags(flags: str, *names: str) -> tuple[list[Flag], list[str]]:
    """Each flag that has one of these names, in order, and all other words."""
    parser = argparse.ArgumentParser(FLAGS_VARIABLE, add_help=False, allow_abbrev=False)
    for name in names:
        flag = functools.partial(Flag, name)
        parser.add_argument(name, dest="all", action="append", nargs="?", type=flag, const=flag(""))
    found, others = parser.parse_known_args([word for word in _flag_words(flags) if word != "="])
    return found.all or [], others


def with_lnc(flags: str, lnc: int | None) -> str:
    """`flags` with one LNC flag in place of any that it had, or with none for None."""
    others = split_flags(flags, *LNC_FLAGS)[1]
    return shlex.join(others if lnc is None else [*others, f"--lnc={lnc}"])


def compiler_flags() -> tuple[str, ...]:
    return tuple(_flag_words(variable(FLAGS_VARIABLE) or ""))


class Devices(NamedTuple):
    chips: int
    target: str | None  # None without a chip, or if the driver names none that we know


def find_devices() -> Devices:
    """Asks the driver's files. `neuron-ls` would also look up the instance's identity."""
    chips = len(glob.glob(DEVICE_FILES))
    if chips:
        for file in sorted(Path(DEVICE_FOLDER).glob("neuron*/info/architecture/instance_type")):
            try:
                return Devices(chips, find_target(file.read_text()).name)
            except (OSError, ValueError):
                continue
    return Devices(chips, None)


def _target_flag() -> str | None:
    flags = variable(FLAGS_VARIABLE)
    return dict(split_flags(flags, "--target")[0]).get("--target") if flags else None


def default_target_with_origin() -> tuple[Target, str]:
    if name := variable(TARGET_VARIABLE):
        origin = TARGET_VARIABLE
    elif name := _target_flag():
        origin = f"--target in {FLAGS_VARIABLE}"
    elif name := find_devices().target:
        origin = "the chip present"
    else:
        name, origin = "trn1", "the default"
    try:
        return find_target(name), origin
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def default_target() -> Target:
    return default_target_with_origin()[0]


def default_lnc() -> int:
    return int(one_of(LNC_VARIABLE, variable(LNC_VARIABLE) or "1", ("1", "2")))


@dataclass(frozen=True)
class Settings:
    runner: str  # never "auto"
    target: Target
    lnc: int
    nki_version: str
    automatic: bool = False  # whether the runner was chosen for the user
    computes: bool = True  # False has the emulator record the trace from shapes alone
    on_launch: Callable[..., None] | None = None  # sees the function and arguments of each kernel
    on_trace: Callable[..., None] | None = None  # sees the emulator's trace, and its arguments
    precheck: bool = True  # whether the emulator runs before the SDK does
    kernel_options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # nki.jit's
    max_instructions: int = field(default_factory=max_instructions)
    max_bytes: int = field(default_factory=max_bytes)
    max_python_seconds: int = field(default_factory=max_python_seconds)
