"""Finds the kernel launches and the LNC settings in a script or a notebook."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.analysis.lnc.degrees import Launch
from workbench.analysis.source.scripts import magic_call, read_pieces
from workbench.core.platform.environment import FLAGS_VARIABLE, LNC_VARIABLE

_SETTINGS = (LNC_VARIABLE, FLAGS_VARIABLE)
_ENVIRON = ("os.environ", "environ")
_COLLECTIONS = (ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp)
_COLLECTION_MAKERS = ("list", "tuple", "dict", "sorted", "Sequential", "ModuleList")
_SHELL_LINE = re.compile(r"^[ \t]*!(?!=).*", re.MULTILINE)  # its quotes need not pair
_ENV_MAGIC = re.compile(r"(\w+)\s*[=\s](.*)")


@dataclass
class Scan:
    """`env` is the environment as the file leaves it. `notes` say what could not be told."""

    env: dict[str, str]
    launches: list[Launch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the text of each script or cell
    is_whole: bool = True  # False if a cell could not be read


def scan(path: Path, env: Mapping[str, str]) -> Scan:
    pieces = read_pieces(path)
    result = Scan(dict(env), notes=[f"{p.problem}; skipped" for p in pieces if p.tree is None])
    result.is_whole = not result.notes
    names = _Names([piece.tree for piece in pieces if piece.tree])
    for place, tree, _, text in pieces:
        result.sources[place] = _SHELL_LINE.sub("", text)
        for node in _host_code(tree, names) if tree else ():
            _note_launch(node, place, names, result)
            _note_settings(node, place, names, result)
    return result


class _Names:
    """What the file's names stand for, as far as its text tells."""

    def __init__(self, trees: list[ast.Module]) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self._jit = {"nki.jit"}
        self._values: dict[str, list[ast.expr | None]] = defaultdict(list)
        for node in nodes:
            self._learn(node)
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        self.kernels = {function.name for function in functions if self.defines_kernel(function)}
        for name, values in self._values.items():
            if all(isinstance(v, ast.Call) and self._is_jit(v) for v in values):
                self.kernels.add(name)

    def _learn(self, node: ast.AST) -> None:
        match node:
            case ast.alias(name="nki" | "neuronxcc.nki", asname=alias):
                self._jit.add(f"{alias or node.name}.jit")
            case ast.ImportFrom(module="nki" | "neuronxcc.nki", names=imported):
                self._jit.update(a.asname or a.name for a in imported if a.name == "jit")
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._values[ast.unparse(target)].append(value)
            case ast.AnnAssign(target=target, value=value):
                self._values[ast.unparse(target)].append(value)
            case ast.For(target=target) | ast.comprehension(target=target):
                self._values[ast.unparse(target)].append(None)
            case ast.AugAssign(target=ast.Name(id=name)) | ast.arg(arg=name):
                self._values[name].append(None)

    def _is_jit(self, node: ast.expr) -> bool:
        return self._is_jit(node.func) if isinstance(node, ast.Call) else _name(node) in self._jit

    def defines_kernel(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.FunctionDef):
            return False
        return any(self._is_jit(decorator) for decorator in node.decorator_list)

    def is_collection(self, name: str) -> bool:
        return any(
            isinstance(value, _COLLECTIONS)
            or (isinstance(value, ast.Call) and _name(value.func).endswith(_COLLECTION_MAKERS))
            for value in self._values.get(name, ())
        )

    def constant(self, node: ast.expr | None, env: Mapping[str, str], depth: int = 0) -> object:
        """The value of a simple expression, or None if it takes a run to know."""
        if depth > 10:
            return None

        def value(inner: ast.expr | None) -> object:
            return self.constant(inner, env, depth + 1)

        match node:
            case ast.Constant(value=literal):
                return literal
            case ast.Name(id=name) if len(self._values.get(name, ())) == 1:
                return value(self._values[name][0])
            case ast.Tuple(elts=[only]):
                return value(only)
            case ast.FormattedValue(value=inner, format_spec=None):
                return value(inner)
            case ast.JoinedStr(values=parts):
                pieces = [value(part) for part in parts]
                return None if None in pieces else "".join(map(str, pieces))
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                start, end = value(left), value(right)
                return start + end if isinstance(start, str) and isinstance(end, str) else None
            case ast.Subscript(value=base, slice=key) if _name(base) in _ENVIRON:
                return env.get(str(value(key)))
            case ast.Call(func=called, args=[first, *rest]):
                name, argument = _name(called), value(first)
                if name.endswith(("environ.get", "getenv")) and argument in _SETTINGS:
                    return env.get(str(argument), value(rest[0]) if rest else None)
                if name == "str" and argument is not None:
                    return str(argument)
                if name in ("int", "nl.nc", "nc") and str(argument).strip().isdecimal():
                    return int(str(argument))
        return None


def _name(node: ast.expr) -> str:
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""


def _host_code(tree: ast.Module, names: _Names) -> list[ast.stmt | ast.expr]:
    """Everything outside the kernels, in the order of the text. A kernel's calls launch nothing."""
    nodes, pending = [], list[ast.AST](tree.body)
    while pending:
        node = pending.pop()
        if not names.defines_kernel(node):
            pending += ast.iter_child_nodes(node)
            if isinstance(node, ast.stmt | ast.expr):
                nodes.append(node)
    return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))


def _note_launch(node: ast.stmt | ast.expr, place: str, names: _Names, result: Scan) -> None:
    match node:
        case ast.Call(func=called) if _name(called) in names.kernels:
            result.launches.append(Launch(_name(called), None, place, node.lineno))
        case ast.Subscript(value=kernel, slice=brackets) if _name(kernel) in names.kernels:
            grid = names.constant(brackets, result.env)
            if type(grid) is int:
                result.launches.append(Launch(_name(kernel), grid, place, node.lineno))
            else:
                result.notes.append(_unknown(place, node, f"the degree of {ast.unparse(node)}"))
        # Of an imported name, only a call with a plausible degree is taken for a launch.
        case ast.Call(func=ast.Subscript(value=kernel, slice=brackets)) if (
            (name := _name(kernel)) and name not in names.kernels and not names.is_collection(name)
        ):
            grid = names.constant(brackets, result.env)
            if type(grid) is int and (grid in (1, 2) or "kernel" in name.lower().split("_")):
                result.launches.append(Launch(name, grid, place, node.lineno))
            elif grid is None and "kernel" in name.lower().split("_"):
                result.notes.append(_unknown(place, node, f"the degree of {name}"))


def _note_settings(node: ast.stmt | ast.expr, place: str, names: _Names, result: Scan) -> None:
    for key, assigned in _assignments(node, result.env):
        name = names.constant(key, result.env)
        if name not in _SETTINGS:
            continue
        value = names.constant(assigned, result.env)
        if value is None:
            result.notes.append(_unknown(place, node, f"the value given to {name}"))
        else:
            result.env[str(name)] = str(value)
            change = f"sets {name} to {value!r}" if value != "" else f"clears {name}"
            result.notes.append(f"{place}:{node.lineno} {change}, whatever the shell has")


def _assignments(node: ast.AST, env: Mapping[str, str]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The names and values that `node` puts in the environment. Removal gives an empty value."""
    text = ast.Constant
    match node:
        case ast.Assign(targets=[ast.Subscript(value=base, slice=key)], value=value):
            if _name(base) in _ENVIRON:
                yield key, value
        case ast.AugAssign(target=ast.Subscript(value=base, slice=ast.Constant(value=str(name)))):
            if _name(base) in _ENVIRON:
                yield text(name), ast.BinOp(text(env.get(name, "")), node.op, node.value)
        case ast.Delete(targets=[ast.Subscript(value=base, slice=key)]) if _name(base) in _ENVIRON:
            yield key, text("")
        case ast.Call(func=ast.Attribute(value=base, attr=method)) if _name(base) in _ENVIRON:
            match method, node.args:
                case "setdefault", [ast.Constant(value=str(name)) as key, value] if name not in env:
                    yield key, value
                case "pop", [key, *_]:
                    yield key, text("")
                case "update", [ast.Dict(keys=keys, values=values)]:
                    yield from ((k, v) for k, v in zip(keys, values, strict=True) if k)
            if method == "update":
                yield from ((text(given.arg), given.value) for given in node.keywords)
    match magic_call(node):
        case ["env" | "set_env", words] if setting := _ENV_MAGIC.fullmatch(words.strip()):
            # IPython expands these from its own variables.
            known = not set(setting[2]) & set("${")
            yield text(setting[1]), text(setting[2].strip() if known else None)


def _unknown(place: str, node: ast.stmt | ast.expr, what: str) -> str:
    return f"{place}:{node.lineno}: {what} is not known without running it, and was not checked"
