"""The few names of AWS's PyTorch packages that kernels' drivers use, on the CPU."""

import functools
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from workbench.core.platform.environment import default_target
from workbench.core.process.user_code import package_of
from workbench.emulator.frontends.nki.namespaces import new_module
from workbench.runners import legacy_launchers
from workbench.runners.emulate import log_supplied
from workbench.runners.jit import jit
from workbench.runners.nki_module import nested

PACKAGES = ("torch_xla", "torch_neuronx", "libtorch_neuronx_lite")
_ACCELERATOR = re.compile(r"(xla|neuron)(:\d+)?")


@functools.cache
def _the_device() -> Any:
    """The CPU, in an object of its own by which a move to the device is recognised."""
    return sys.modules["torch"].device("cpu")


def _device(*args: Any, **kwargs: Any) -> Any:
    return _the_device()


def _wait(*args: Any, **kwargs: Any) -> None:
    """On the CPU, all work is done by the time that its call returns."""


def _trace(func: Callable[..., Any], example_inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Tracing runs the function once, which is when a kernel's faults would show."""
    func(*example_inputs) if isinstance(example_inputs, tuple) else func(example_inputs)
    return func


def _nki_op(name: str, *, mutates_args: Any = (), fake_fn: Any = None) -> Any:
    return sys.modules["torch"].library.custom_op(name, mutates_args=mutates_args)


def _platform(*args: Any, **kwargs: Any) -> str:
    return default_target().name


_MODULES: dict[str, dict[str, Any]] = {
    "torch_xla": {"device": _device, "sync": _wait},
    "torch_xla.core": {},
    "torch_xla.core.xla_model": {
        "xla_device": _device,
        "mark_step": _wait,
        "wait_device_ops": _wait,
    },
    "torch_neuronx": {
        "nki_jit": legacy_launchers.jit,
        "nki_op": _nki_op,
        "wrap_nki": jit,
        "trace": _trace,
        "synchronize": _wait,
    },
    "torch_neuronx.nki_hop": {"wrap_nki": jit},
    "torch_neuronx.utils": {"get_platform_target": _platform},
    "torch_neuronx.xla_impl": {},
    "torch_neuronx.xla_impl.ops": {"nki_jit": legacy_launchers.jit},
    "libtorch_neuronx_lite": {},
    "libtorch_neuronx_lite.compile": {},
    "libtorch_neuronx_lite.compile.platform": {"get_platform_target": _platform},
    "libtorch_neuronx_lite.nki": {},
    "libtorch_neuronx_lite.nki.nki_hop": {"wrap_nki": jit},
}


def _refuse(module: ModuleType, name: str) -> NoReturn:
    package = package_of(module.__name__)
    supplied = [f"{m}.{n}" for m, names in _MODULES.items() if m.startswith(package) for n in names]
    raise AttributeError(
        f"{module.__name__}.{name} needs the real {package}, which is not installed. In its place, "
        f"`workbench exec` supplies only {', '.join(supplied)}"
    )


def supply(package: str) -> None:
    """Put the stand-in for one of `PACKAGES` in `sys.modules`, as that package is imported."""
    _keep_tensors_on_the_cpu()
    own = (name for name in _MODULES if package_of(name) == package)
    sys.modules.update(nested({name: new_module(name, _MODULES[name], _refuse) for name in own}))
    if package != "torch_xla":
        vars(sys.modules["torch"])["neuron"] = SimpleNamespace(synchronize=_wait)
    log_supplied(package)


@functools.cache
def _keep_tensors_on_the_cpu() -> None:
    """A move to the device or from it copies, so a kernel never writes to the host's tensor."""
    import torch

    on_device: weakref.WeakSet[Any] = weakref.WeakSet()  # of storages

    def names_device(value: Any) -> bool:
        """Drivers also name it in a string, as in `x.to("xla")` or `device="neuron"`."""
        named = isinstance(value, str | torch.device) and _ACCELERATOR.fullmatch(str(value))
        return bool(named) or value is _the_device()

    def has_storage(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.layout == torch.strided

    def is_there(value: Any) -> bool:
        return has_storage(value) and value.untyped_storage() in on_device

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
        ) -> Any:
            given = [*args, *(kwargs or {}).values()]
            result = func(
                *("cpu" if names_device(value) else value for value in args),
                **{k: "cpu" if names_device(v) else v for k, v in (kwargs or {}).items()},
            )
            arrives = any(map(names_device, given))
            names_host = any(isinstance(value, str) and value == "cpu" for value in given)
            leaves = func is torch.Tensor.cpu or (func is torch.Tensor.to and names_host)
            if any(result is value for value in given) and has_storage(result):
                if not (leaves if is_there(result) else arrives):
                    return result
                result = result.clone()
            if has_storage(result) and not leaves and (arrives or any(map(is_there, given))):
                on_device.add(result.untyped_storage())
            return result

    OnCpu().__enter__()  # type: ignore[no-untyped-call]
