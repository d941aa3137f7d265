"""Python that a simulator runs, but that NKI's own parser does not take.

That parser reads the kernel up to NKI 0.6, and in 0.7 under NKI_COMPILER_FRONTEND=custom.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.source import Definition, Sources, called_name, kernel_definitions
from workbench.core.findings import Finding
from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.user_code import home_of, is_library
from workbench.core.rules import RULES

_MEETS = "NKI's parser meets "


_RULE_FOR_NODE: dict[type[ast.AST], str] = {
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), "parser-comprehension"
    ),
    **dict.fromkeys((ast.Set, ast.NamedExpr, ast.Yield, ast.YieldFrom), "parser-rare-expression"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "parser-import"),
    **dict.fromkeys((ast.Global, ast.Nonlocal), "parser-shared-variable"),
    ast.FunctionDef: "parser-nested-def",
    ast.Lambda: "parser-lambda",
    ast.Try: "parser-try",
    ast.Raise: "parser-raise",
    ast.ClassDef: "parser-inner-class",
    ast.Delete: "parser-delete",
    ast.Match: "parser-match",
}
_BRANCHES = (ast.If, ast.IfExp, ast.Assert)


def check_source_is_read(run: CheckedRun) -> Iterator[Finding]:
    """The legacy compiler and the parser refuse things that show only in the source."""
    trace = run.trace
    if trace.nki_version == LEGACY or capabilities.uses_parser(trace.nki_version):
        sources = Sources(trace.sources)
        for file in trace.sources:
            if file and not sources.tree(file).body:
                problem = f"the source of {file} cannot be read, so its Python was not checked"
                cure = "Define the kernel in a file or a notebook cell"
                yield from RULES["check-left-out"].broken(trace, problem, run.definition, cure)


def check_python_subset(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    if not capabilities.uses_parser(trace.nki_version):
        return
    # Asked for in a later version, the parser still refuses what it did in its last own one.
    own_version = capabilities.PARSER.in_nki(trace.nki_version)
    earlier = SimpleNamespace(target=trace.target, nki_version=capabilities.PARSER.versions[-1])
    for definition in kernel_definitions(run.function, trace, list(run.given.values())):
        for name, line in _breaches(definition):
            rule = RULES[name]
            is_reported = any(item.scope.in_nki(trace.nki_version) for item in rule.evidence)
            setting: Any = trace if own_version or is_reported else earlier
            what = rule.fault.removeprefix(_MEETS)
            problem = f"the parser of NKI {trace.nki_version} does not take {what}"
            yield from rule.broken(setting, problem, [(definition.file, line)])


def _breaches(definition: Definition) -> Iterator[tuple[str, int]]:
    function = definition.node
    if function.args.kwonlyargs:
        rule = "parser-keyword-only" if definition.is_kernel else "parser-helper-keyword-only"
        yield rule, function.args.kwonlyargs[0].lineno
    if function.args.kwarg:
        yield "parser-keyword-expansion", function.args.kwarg.lineno
    nodes: list[Any] = [node for statement in function.body for node in ast.walk(statement)]
    inner = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    enclosing = _enclosing_variables(definition)
    # Names and values are looked at only in the branches that are taken, which we cannot tell.
    conditional = {part for node in nodes if isinstance(node, _BRANCHES) for part in ast.walk(node)}
    for node in nodes:
        found = _rule_for_syntax(node)
        if not found and node not in conditional:
            found = _rule_for_value(node, definition)
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in inner:
                found = "parser-inner-call"
            case ast.Name(id=name) if name in enclosing:
                found = "parser-closure"
        if found:
            yield found, node.lineno


def _rule_for_syntax(node: ast.AST) -> str | None:
    match node:
        case ast.Compare(comparators=[ast.Constant(value=None)]):
            return None  # AWS's own kernel library is full of `is None`
        case ast.Compare(ops=operators):
            return (
                "parser-identity"
                if any(isinstance(o, ast.Is | ast.IsNot) for o in operators)
                else None
            )
        case ast.Tuple(elts=targets, ctx=ast.Store()) | ast.List(elts=targets, ctx=ast.Store()):
            return (
                "parser-unpacking" if any(isinstance(t, ast.Subscript) for t in targets) else None
            )
        case ast.For(target=ast.Tuple() | ast.List()):
            return "parser-loop-unpacking"
        case ast.keyword(arg=None):
            return "parser-keyword-expansion"
        case ast.FormattedValue(format_spec=ast.JoinedStr()):
            return "parser-format-specifier"
    return _RULE_FOR_NODE.get(type(node))


def _rule_for_value(node: ast.AST, definition: Definition) -> str | None:
    match node:
        case ast.Dict(keys=keys):
            constants = [key.value for key in keys if isinstance(key, ast.Constant)]
            return None if all(isinstance(key, str) for key in constants) else "parser-dict-key"
        case ast.Call(func=ast.Name(id="getattr" | "repr")):
            return "parser-reflection"
        case ast.Call(func=ast.Name(id="list"), args=[ast.Call(func=ast.Name(id="range"))]):
            return "parser-listed-range"
        case ast.Call() if called_name(node) in ("fori_loop", "while_loop"):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return "parser-partial-body" if "partial" in map(called_name, arguments) else None
        case ast.Call(func=ast.Name(id=name)) if definition.function:
            kind = inspect.unwrap(definition.function).__globals__.get(name)
            if isinstance(kind, type) and not is_library(home_of(kind)):
                bases = {base.__name__ for base in kind.__mro__}
                return None if bases & {"NKIObject", "Enum"} else "parser-plain-class"
    return None


def _enclosing_variables(definition: Definition) -> set[str]:
    """Modules are left out: kernels that import `nki` in a builder function do compile."""
    names, function = set(), definition.function
    if function and function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                if not isinstance(cell.cell_contents, ModuleType):
                    names.add(name)
    return names
