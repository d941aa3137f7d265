"""Finds each use of `neuronxcc.nki` in source code, and says what replaces it in `nki`."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from workbench.emulator.frontends.legacy.modules import PACKAGE
from workbench.emulator.frontends.nki.namespaces import KEYWORDS, NAMES, submodule

_LAUNCHERS = ("jit", "baremetal", "benchmark", "profile", "trace", "nki_jit")
_NOT_TENSORS = (
    *("arange", "ds", "par_dim", "program_id", "program_ndim", "num_programs", "nc", "spmd_dim"),
    *("affine_range", "sequential_range", "static_range", "finfo", "static_cast", "get_nc_version"),
)
_MOVED = {
    "tensor": "nl.NkiTensor",
    "compiler.no_reorder": "nl.no_reorder",
    "isa.dma_engine": "nisa.engine.dma",
    "isa.sendrecv": "nki.lnc.sendrecv without pipe_id, or nisa.sendrecv before NKI 0.8",
    "isa.core_barrier": "nki.lnc.core_barrier, or nisa.core_barrier before NKI 0.8",
    "kernels": "the kernel of that name in nki-library",
    "nccl": "nki.collectives",
}
_KEYWORDS = {
    **KEYWORDS,
    "mode": "Leave it out. To simulate, call nki.simulate(kernel)(...)",
    "platform_target": "Set NEURON_PLATFORM_TARGET_OVERRIDE, or pass target to wb.run",
    "compute_dtype": "Leave it out",
}
_METHODS = {
    "astype": "nl.copy(x, dtype=...)",
    "broadcast_to": "nl.broadcast_to(x, shape), or x.broadcast(dim, size) along a free dimension",
    "expand_dims": "nl.expand_dims(x, axis)",
    "assert_shape": "assert x.shape == ...",
}
_OPERATORS = {"max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}
_NEW_OPERANDS = {
    "isa.memset": ", in place of the shape",
    "isa.iota": ". The expression becomes pattern, offset and channel_multiplier",
    "isa.affine_select": ". The predicate becomes pattern, offset, channel_multiplier and cmp_op",
}
_GRID = "kernel[2] now means two cores. Loop over any other points inside the kernel"


class Use(NamedTuple):
    line: int
    what: str
    advice: str


class Porter:
    """Takes a script, or a notebook's cells in order: it remembers what earlier ones defined."""

    def __init__(self) -> None:
        self._imported: dict[str, str] = {}  # the full name behind each local one
        self._kernels: set[str] = set()
        self._tensors: set[str] = set()

    def uses_in(self, tree: ast.Module) -> list[Use]:
        """In the order of their lines, and each kind once for a line."""
        own: set[str] = set()
        found = [use for node in ast.walk(tree) for use in self._imports(node, own)]
        found += self._visit(tree)
        return sorted(dict.fromkeys(found), key=lambda use: use.line)

    @property
    def _is_legacy(self) -> bool:
        return any(full.startswith("neuronxcc") for full in self._imported.values())

    def _imports(self, node: ast.AST, own: set[str]) -> Iterator[Use]:
        """`own` gathers the legacy names of this script or cell, which may import both APIs."""
        if not isinstance(node, ast.Import | ast.ImportFrom):
            return
        for alias in node.names:
            source = getattr(node, "module", None)
            full = f"{source}.{alias.name}" if source else alias.name
            local = alias.asname or (alias.name if source else alias.name.partition(".")[0])
            if full.startswith("torch_neuronx") and alias.name == "nki_jit":
                self._imported[local] = f"{PACKAGE}.nki_jit"
                yield Use(
                    node.lineno, "torch_neuronx's nki_jit", "Use nki.jit, and return the outputs"
                )
            elif full == "numpy" or full.partition(".")[0] == "neuronxcc":
                self._imported[local] = full if alias.asname or source else local
                if f"{full}.".startswith(f"{PACKAGE}."):
                    yield Use(node.lineno, f"import of {full}", _new_import(full))
            elif local not in own:
                self._imported.pop(local, None)  # an earlier cell's
            own.update({local} & self._imported.keys())

    def _full_name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            base = self._full_name(node.value)
            return base and f"{base}.{node.attr}"
        return self._imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _path(self, node: ast.AST) -> str:
        """What `node` names below `neuronxcc.nki`, such as "isa.iota", or nothing."""
        full = self._full_name(node.func if isinstance(node, ast.Call) else node)
        return full.removeprefix(f"{PACKAGE}.") if full.startswith(f"{PACKAGE}.") else ""

    def _is_launcher(self, node: ast.AST) -> bool:
        inner = node.func if isinstance(node, ast.Call) else None
        return self._path(node) in _LAUNCHERS or (inner is not None and self._is_launcher(inner))

    def _is_tensor(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name):
                return name in self._tensors
            case ast.Subscript(value=inner) | ast.UnaryOp(operand=inner):
                return self._is_tensor(inner)
            case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
                is_identity = isinstance(getattr(node, "ops", [None])[0], ast.Is | ast.IsNot)
                return not is_identity and (self._is_tensor(left) or self._is_tensor(right))
            case ast.Call(func=function):
                module, _, name = self._path(node).rpartition(".")
                is_view = isinstance(function, ast.Attribute) and self._is_tensor(function.value)
                return is_view or (module in ("language", "isa") and name not in _NOT_TENSORS)
        return False

    def _visit(self, node: ast.AST) -> Iterator[Use]:
        if isinstance(node, ast.FunctionDef):
            self._tensors = set()
            self._kernels.discard(node.name)
            if any(map(self._is_launcher, node.decorator_list)):
                self._kernels.add(node.name)
        if isinstance(node, ast.Attribute | ast.Name) and (path := self._path(node)):
            if advice := _new_name(path):
                yield Use(node.lineno, ast.unparse(node), advice)
            return
        yield from self._forms(node)
        for child in ast.iter_child_nodes(node):
            yield from self._visit(child)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in (target.id for target in targets if isinstance(target, ast.Name)):
                (self._tensors.add if self._is_tensor(node.value) else self._tensors.discard)(name)
                if self._is_launcher(node.value):
                    self._kernels.add(name)

    def _forms(self, node: ast.AST) -> Iterator[Use]:
        """The legacy uses that are not names."""
        match node:
            case ast.AugAssign(value=value) if self._path(value).endswith("matmul"):
                advice = "Call nisa.nc_matmul(dst, stationary, moving): it adds onto earlier ones"
                yield Use(node.lineno, "+= of a matmul", advice)
            case ast.AugAssign() if self._is_tensor(node.target) or self._is_tensor(node.value):
                advice = "Call nisa.tensor_tensor or nisa.tensor_scalar, with the tile as dst too"
                yield Use(node.lineno, "an in-place operator on a tile", advice)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() if self._is_tensor(node):
                advice = "Call nl.add, nl.multiply and their kin, or an instruction of nisa"
                yield Use(node.lineno, "an operator on a tile", advice)
            case ast.Assign(targets=[ast.Subscript() as target], value=value) if self._is_tensor(
                target
            ) or self._path(value).startswith(("language.", "isa.")):
                advice = "Pass the view as dst to an instruction: assigning costs an extra copy"
                yield Use(node.lineno, "assignment to a subscript", advice)
            case ast.Subscript(value=ast.Name(id=name)) if name in self._kernels:
                yield Use(node.lineno, "a launch grid", _GRID)
            case ast.Call(func=ast.Subscript(slice=ast.Tuple())) if self._is_legacy:
                yield Use(node.lineno, "a launch grid", _GRID)
            case ast.Call() if self._path(node):
                yield from self._call(node, self._path(node))
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if self._is_tensor(owner):
                if name in _METHODS:
                    yield Use(node.lineno, f".{name}()", f"Use {_METHODS[name]}")

    def _call(self, node: ast.Call, path: str) -> Iterator[Use]:
        called, parameters = ast.unparse(node.func), _parameters(path)
        if path.startswith("isa.") and "dst" in parameters:
            if path == "isa.nc_stream_shuffle" and node.args:
                yield Use(node.lineno, f"{called} by position", "Pass dst= and src= by name")
            elif all(keyword.arg != "dst" for keyword in node.keywords):
                extra = _NEW_OPERANDS.get(path, "")
                advice = f"Allocate the result with nl.ndarray, and pass it first, as dst{extra}"
                yield Use(node.lineno, f"the result of {called}", advice)
        if path == "language.matmul" and all(k.arg != "transpose_x" for k in node.keywords):
            advice = "Transpose x first, and call nisa.nc_matmul"
            yield Use(node.lineno, f"{called} without transpose_x", advice)
        for keyword in node.keywords:
            name = keyword.arg or ""
            is_known = parameters or path == "jit" or name == "mask"
            is_known = is_known and (name != "dtype" or path.startswith("isa."))
            if name in _KEYWORDS and name not in parameters and is_known:
                yield Use(keyword.lineno, f"{name}=", _KEYWORDS[name])
            elif name and parameters and name not in parameters:
                advice = f"It now takes {', '.join(parameters)}"
                yield Use(keyword.lineno, f"{name}= of {called}", advice)
            elif name == "perf_mode":
                yield Use(keyword.lineno, "perf_mode=", "Pass nisa.matmul_perf_mode.double_row")
            elif name == "buffer" and self._path(keyword.value) == "language.hbm":
                yield Use(keyword.lineno, "buffer=nl.hbm", "For an output, use nl.shared_hbm")
        for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
            module, _, name = self._full_name(argument).partition(".")
            if module == "numpy" and name in submodule("nki.language").__all__:
                yield Use(
                    argument.lineno, ast.unparse(argument), f"Use nl.{_OPERATORS.get(name, name)}"
                )


def _new_import(full: str) -> str:
    path = full.removeprefix(PACKAGE).lstrip(".")
    if path.partition(".")[0] == "compiler":
        return "Drop it. Each use of it is listed with what replaces it"
    return _new_name(path) or f"Import {full.removeprefix('neuronxcc.')}"


def _new_name(path: str) -> str:
    """What to use for a name that is gone or has moved. Nothing for one that is still there."""
    parts = path.split(".")
    for known in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        if known in _MOVED:
            return f"Use {_MOVED[known]}"
    if gone := next((part for part in parts if part in NAMES), None):
        return f"Use {NAMES[gone]}"
    if parts[0] in ("language", "isa") and len(parts) > 1 and "constants" not in parts:
        is_there = parts[1] in submodule(f"nki.{parts[0]}").__all__
        return "" if is_there else "It is gone, with no direct replacement"
    return "It is gone, with no direct replacement" if parts[0] == "compiler" and parts[1:] else ""


@functools.cache
def _parameters(path: str) -> list[str]:
    """Those of the current function of that name, if there is one."""
    module, _, name = path.partition(".")
    names = vars(submodule(f"nki.{module}")) if module in ("language", "isa") else {}
    function: Any = names.get(name)
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
