"""Works out the LNC degree of kernels, scripts and the compiler, and how to make them agree."""

import ast
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from workbench.analysis.source import magic_call, read_pieces
from workbench.core.arguments import integer
from workbench.core.findings import FindingList, Findings
from workbench.core.platform.capabilities import LNC_VARIABLE_SETS_KERNEL, checked_version
from workbench.core.platform.environment import FLAGS_VARIABLE as FLAGS
from workbench.core.platform.environment import LNC_FLAGS, split_flags, variable, with_lnc
from workbench.core.platform.environment import LNC_VARIABLE as VARIABLE
from workbench.core.platform.installed_sdk import default_nki_version
from workbench.core.platform.targets import Target, find_target
from workbench.core.rules import RULES
from workbench.core.showable import Card, Showable, Table, Unprinted, badge, code, quiet


class Launch(NamedTuple):
    """One call of a kernel, with the degree in its brackets."""

    name: str
    grid: int | None
    file: str = ""
    line: int = 0

    @property
    def call(self) -> str:
        return f"{self.name}(...)" if self.grid is None else f"{self.name}[{self.grid}](...)"

    @property
    def where(self) -> str:
        return f" at {PurePath(self.file).name}:{self.line}" if self.file else ""


class Degree(NamedTuple):
    """A degree and the setting that it comes from. `value` is None if that is not a number."""

    value: int | None
    origin: str


class LncReport(Showable):
    """The verdict on one graph. `fix` lists the changes that together clear its findings."""

    def __init__(
        self,
        target: str | Target,
        launches: Sequence[Launch],
        env: Mapping[str, Any] | None = None,
        nki_version: str | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        settings = _Settings(find_target(target), env, nki_version)
        self.target, self.nki_version = settings.target.name, settings.nki_version
        self.compiler, self.runtime = settings.compiler, settings.runtime
        self.kernels = tuple((launch, settings.kernel(launch)) for launch in launches)
        degrees = {degree.value for _, degree in self.kernels}
        self.kernel_lnc = degrees.pop() if len(degrees) == 1 else None  # None if they differ
        self.compiler_lnc = self.compiler.value
        faults = [*_unreadable(settings), *_unsupported(settings, launches)]
        faults += _mismatches(settings, self.kernels)
        self.fix = tuple(dict.fromkeys(_changes(settings, launches))) if faults else ()
        self.notes = (*notes, *_notes(settings, bool(faults)))
        self._cure = "To fix it: " + "; ".join(self.fix)
        self.findings = Findings(
            finding
            for rule, problem, at in dict.fromkeys(faults)
            for finding in RULES[rule].broken(settings, problem, [(at.file, at.line)], self._cure)
        )

    @property
    def ok(self) -> bool:
        return all(finding.accepted for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def _card(self) -> Card:
        degrees = [(launch.call + launch.where, degree) for launch, degree in self.kernels]
        degrees += [("compiler", self.compiler), ("runtime", self.runtime)]
        rows = [
            ("", who, "?" if value is None else value, f"from {origin}")
            for who, (value, origin) in degrees
        ]
        advice = f". {self._cure}"  # which each finding repeats
        faults = [replace(f, message=f.message.removesuffix(advice)) for f in self.findings]
        verdict = "ok" if self.ok else ", ".join(dict.fromkeys(f.code for f in self.findings))
        return Card(
            "The LNC degrees agree" if self.ok else "This LNC configuration will not compile",
            Table(("", "", Unprinted("LNC"), ""), rows, right=[2], code=[1]),
            FindingList(faults),
            *((badge("fix", "good", printed="fix:"), " ", code(change)) for change in self.fix),
            *(quiet("note: ", note) for note in self.notes),
            note=f"{self.target}, NKI {self.nki_version}",
            tone="good" if self.ok else "error",
            headline=f"LNC on {self.target} with NKI {self.nki_version}: {verdict}",
        )


def check_lnc(
    target: str | Target,
    grid: int | Sequence[int | None] | Mapping[str, int | None] | None = None,
    env: Mapping[str, Any] | None = None,
    *,
    nki_version: str | None = None,
) -> LncReport:
    """Check that a kernel and the compiler would get one LNC degree, which `target` has.

    `grid` is the number in the launch's brackets, or None without brackets. For several kernels
    of one graph, give a list of those or a dict by kernel name. `env` defaults to `os.environ`.
    """
    return LncReport(target, _launches(grid), env, nki_version)


class _Settings:
    """The environment, read once."""

    def __init__(
        self, target: Target, env: Mapping[str, Any] | None, nki_version: str | None
    ) -> None:
        if not isinstance(env, Mapping | None):
            raise TypeError(f"env must be a mapping such as os.environ, not {type(env).__name__}")
        self.target = target
        version = default_nki_version(env) if nki_version is None else nki_version
        self.nki_version = checked_version("nki_version", version)
        self.variable_sets_kernel = LNC_VARIABLE_SETS_KERNEL.in_nki(self.nki_version)
        self.variable_text = text = (variable(VARIABLE, env) or "").strip("'\" \t")
        self.flags = variable(FLAGS, env) or ""
        self.flags_problem = ""
        try:
            self.options = split_flags(self.flags, *LNC_FLAGS)[0]
        except ValueError as error:
            self.options, self.flags_problem = [], str(error)

        self.variable = Degree(_number(text), VARIABLE) if text else None
        self.flag = None
        if self.options:
            self.flag = Degree(_number(self.options[-1].value), f"{self.options[-1]} in {FLAGS}")
        elif self.flags_problem:
            self.flag = Degree(None, FLAGS)
        self.runtime = self.variable or Degree(target.max_lnc, f"the default on {target.name}")
        self.compiler = self.flag or self.runtime

    def kernel(self, launch: Launch) -> Degree:
        if launch.grid is not None:
            return Degree(launch.grid, "the brackets")
        if not self.variable_sets_kernel:
            return Degree(1, f"the default without brackets in NKI {self.nki_version}")
        return self.variable or Degree(1, "the default without brackets")

    def supports(self, value: int | None) -> bool:
        return value is not None and 1 <= value <= self.target.max_lnc


# A finding's rule, its message without the fix, and the launch that it is about.
_Fault = tuple[str, str, Launch]
_ENVIRONMENT = Launch("", None)


def _unreadable(settings: _Settings) -> Iterator[_Fault]:
    problems = [settings.flags_problem] if settings.flags_problem else []
    if settings.variable and settings.variable.value is None:
        problems.append(f"{VARIABLE} is {settings.variable_text!r}, but must be 1 or 2")
    for name, value in settings.options:
        if _number(value) is None:
            given = f"is {value!r}" if value else "has no value"
            problems.append(f"{name} in {FLAGS} {given}, but must be 1 or 2")
    for problem in problems:
        yield "invalid-setting", problem, _ENVIRONMENT


def _unsupported(settings: _Settings, launches: Sequence[Launch]) -> Iterator[_Fault]:
    exported = settings.variable
    in_use = exported in [settings.compiler, *map(settings.kernel, launches)]
    if exported and exported.value == 2 and not in_use:
        exported = None  # only the runtime reads it, which gets a note
    asked = [(degree, _ENVIRONMENT) for degree in (exported, settings.flag) if degree]
    asked += [(Degree(launch.grid, launch.call), launch) for launch in launches]
    for (value, origin), launch in asked:
        if value is not None and not settings.supports(value):
            yield "unsupported-lnc", unsupported_degree(origin, value, settings.target), launch


def unsupported_degree(who: str, value: int, target: Target) -> str:
    allowed = "LNC 1" if target.max_lnc == 1 else "LNC 1 and 2"
    return f"{who} asks for LNC {value}, but {target.name} has only {allowed}"


def _mismatches(settings: _Settings, kernels: Sequence[tuple[Launch, Degree]]) -> Iterator[_Fault]:
    compiler = settings.compiler
    for launch, degree in kernels:
        if None not in (degree.value, compiler.value) and degree.value != compiler.value:
            message = (
                f"{launch.name} has LNC {degree.value} from {degree.origin}, "
                f"but the compiler has LNC {compiler.value} from {compiler.origin}"
            )
            yield "mismatched-lnc", message, launch


def _intended(settings: _Settings, launches: Sequence[Launch]) -> int:
    """The degree to settle on: the variable's, else the brackets', the flag's or the default."""
    grids = {launch.grid for launch in launches if settings.supports(launch.grid)}
    wishes = [
        settings.variable and settings.variable.value,
        grids.pop() if len(grids) == 1 else None,
        settings.flag and settings.flag.value,
    ]
    return next((w for w in wishes if w and settings.supports(w)), settings.target.max_lnc)


def _changes(settings: _Settings, launches: Sequence[Launch]) -> Iterator[str]:
    lnc = _intended(settings, launches)
    if settings.runtime.value != lnc or (settings.variable is None and settings.target.max_lnc > 1):
        yield f"export {VARIABLE}={lnc}"
    if settings.flags_problem:
        yield f"close the quote in {FLAGS}"
    elif any(_number(option.value) != lnc for option in settings.options):
        rest = with_lnc(settings.flags, None)
        yield f"export {FLAGS}={_quoted(rest)}" if rest else f"unset {FLAGS}"
    for launch in launches:
        wanted = None if settings.variable_sets_kernel else lnc
        if (launch.grid or (lnc if settings.variable_sets_kernel else 1)) != lnc:
            yield f"write {launch._replace(grid=wanted).call} for {launch.call}{launch.where}"


def _quoted(text: str) -> str:
    """Quoted for a shell, in the form that is easier to read."""
    return f'"{text}"' if "'" in text and not set(text) & set('"$`\\!') else shlex.quote(text)


def _notes(settings: _Settings, faulty: bool) -> Iterator[str]:
    compiler, runtime = settings.compiler.value, settings.runtime.value
    if len({option.value for option in settings.options}) > 1:
        yield f"{FLAGS} gives the degree {len(settings.options)} times; the last is taken to count"
    # No finding, because a graph is often compiled on one machine and run on another.
    if not faulty and compiler != runtime:
        yield (
            f"this compiles for LNC {compiler}, but a runtime at LNC {runtime} will not load it. "
            f"Where it runs, export {VARIABLE}={compiler}"
        )
    if faulty and not settings.variable_sets_kernel:
        yield f"in NKI {settings.nki_version} only brackets set a kernel's degree"


def _launches(grid: Any) -> list[Launch]:
    if isinstance(grid, Mapping):
        named = {str(name): value for name, value in grid.items()}
    elif isinstance(grid, list | tuple):
        named = {f"kernel_{number}": value for number, value in enumerate(grid, 1)}
    else:
        named = {"kernel": grid}
    if not named:
        raise ValueError("grid lists no kernel: pass None for one that has no brackets")
    return [Launch(k, None if v is None else integer("grid", v, 1)) for k, v in named.items()]


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else None


_SETTINGS = (VARIABLE, FLAGS)
_ENVIRON = ("os.environ", "environ")
_COLLECTIONS = (ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp)
_COLLECTION_MAKERS = ("list", "tuple", "dict", "sorted", "Sequential", "ModuleList")
_SHELL_LINE = re.compile(r"^[ \t]*!(?!=).*", re.MULTILINE)  # its quotes need not pair
_ENV_MAGIC = re.compile(r"(\w+)\s*[=\s](.*)")


class Scan:
    """`env` is the environment as the file leaves it. `notes` say what could not be told."""

    def __init__(self, path: Path, env: Mapping[str, str]) -> None:
        pieces = read_pieces(path)
        self.env = dict(env)
        self.launches: list[Launch] = []
        self.notes = [f"{piece.problem}; skipped" for piece in pieces if piece.tree is None]
        self.is_whole = not self.notes  # False if a cell could not be read
        self.sources = {piece.place: _SHELL_LINE.sub("", piece.text) for piece in pieces}
        names = _Names([piece.tree for piece in pieces if piece.tree])
        for place, tree, _, _ in pieces:
            for node in _host_code(tree, names) if tree else ():
                _note_launch(node, place, names, self)
                _note_settings(node, place, names, self)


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
