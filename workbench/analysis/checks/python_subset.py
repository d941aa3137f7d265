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

from workbench.analysis.checks.checked_run import NOT_CHECKED, CheckedRun
from workbench.analysis.source import Definition, Sources, called_name, kernel_definitions
from workbench.core.findings import Finding
from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.user_code import home_of, is_library
from workbench.core.rules import Rule

_MEETS = "NKI's parser meets "


def _refused(name: str, what: str, cure: str) -> Rule:
    return Rule(name, "wont-compile", _MEETS + what, cure)


_MOVE_OUT = "Move it to module level, and give it arguments"
COMPREHENSION = _refused(
    "parser-comprehension",
    "a comprehension or a generator expression",
    "Write a for loop that appends to a list",
)
NESTED_DEF = _refused("parser-nested-def", "a nested `def`", _MOVE_OUT)
INNER_CALL = _refused(
    "parser-inner-call",
    "a call of a nested `def`, which may only be the body of `fori_loop` or `while_loop`",
    _MOVE_OUT,
)
LAMBDA = _refused("parser-lambda", "a `lambda`", "Write a function at module level")
CLOSURE = _refused(
    "parser-closure",
    "a variable of an enclosing function, as in a kernel factory",
    "Pass it as an argument, or make it a global of the module",
)
UNPACKING = _refused(
    "parser-unpacking", "unpacking into a subscript", "Assign each item on its own line"
)
LOOP_UNPACKING = _refused(
    "parser-loop-unpacking",
    "a `for` loop that unpacks its items, as over `enumerate` or `zip`",
    "Loop over one index, and look the items up in the body",
)
IDENTITY = _refused("parser-identity", "`is` or `is not`, other than with `None`", "Use == or !=")
KEYWORD_ONLY = _refused(
    "parser-keyword-only", "`*` in a kernel's signature", "Remove it, and put defaults last"
)
HELPER_KEYWORD_ONLY = _refused(
    "parser-helper-keyword-only", "`*` in a helper's signature", "Remove it"
)
KEYWORD_EXPANSION = _refused(
    "parser-keyword-expansion", "`**` in a signature or a call", "Name each argument"
)
TRY = _refused("parser-try", "a `try` statement", "Test the condition with if or assert")
RAISE = _refused(
    "parser-raise",
    "a `raise` statement, even in a branch that is not taken",
    "Write assert condition, message",
)
IMPORT = _refused("parser-import", "an `import` inside a function", "Move it to module level")
SHARED_VARIABLE = _refused(
    "parser-shared-variable",
    "`global` or `nonlocal`",
    "Keep the state in a dict or a list, and pass that",
)
INNER_CLASS = _refused(
    "parser-inner-class", "a class defined inside a function", "Move it to module level"
)
DELETE = _refused(
    "parser-delete", "a `del` statement", "Remove it: the compiler frees tiles by itself"
)
MATCH = _refused("parser-match", "a `match` statement", "Write if and elif")
RARE_EXPRESSION = _refused(
    "parser-rare-expression", "a set, `:=` or `yield`", "Use a list, and plain assignments"
)
FORMAT_SPECIFIER = _refused(
    "parser-format-specifier", "a format specifier in an f-string", "Remove it"
)
DICT_KEY = _refused(
    "parser-dict-key", "a dict whose keys are not strings", "Use strings as keys, or index a tuple"
)
REFLECTION = _refused("parser-reflection", "`getattr` or `repr`", "Name the attribute, or use str")
LISTED_RANGE = _refused(
    "parser-listed-range", "`list(range(...))`", "Write the list out, or append in a for loop"
)
PARTIAL_BODY = _refused(
    "parser-partial-body", "`functools.partial` as the body of a device loop", "Write a nested def"
)
PLAIN_CLASS = _refused(
    "parser-plain-class",
    "an instance of a class that does not derive from `nl.NKIObject`",
    "Make nl.NKIObject its only base class",
)

_RULE_FOR_NODE: dict[type[ast.AST], Rule] = {
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), COMPREHENSION),
    **dict.fromkeys((ast.Set, ast.NamedExpr, ast.Yield, ast.YieldFrom), RARE_EXPRESSION),
    **dict.fromkeys((ast.Import, ast.ImportFrom), IMPORT),
    **dict.fromkeys((ast.Global, ast.Nonlocal), SHARED_VARIABLE),
    ast.FunctionDef: NESTED_DEF,
    ast.Lambda: LAMBDA,
    ast.Try: TRY,
    ast.Raise: RAISE,
    ast.ClassDef: INNER_CLASS,
    ast.Delete: DELETE,
    ast.Match: MATCH,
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
                yield from NOT_CHECKED.broken(trace, problem, run.definition, cure)


def check_python_subset(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    if not capabilities.uses_parser(trace.nki_version):
        return
    # Asked for in a later version, the parser still refuses what it did in its last own one.
    own_version = capabilities.PARSER.in_nki(trace.nki_version)
    earlier = SimpleNamespace(target=trace.target, nki_version=capabilities.PARSER.versions[-1])
    for definition in kernel_definitions(run.function, trace, list(run.given.values())):
        for rule, line in _breaches(definition):
            is_reported = any(item.scope.in_nki(trace.nki_version) for item in rule.evidence)
            setting: Any = trace if own_version or is_reported else earlier
            what = rule.fault.removeprefix(_MEETS)
            problem = f"the parser of NKI {trace.nki_version} does not take {what}"
            yield from rule.broken(setting, problem, [(definition.file, line)])


def _breaches(definition: Definition) -> Iterator[tuple[Rule, int]]:
    function = definition.node
    if function.args.kwonlyargs:
        rule = KEYWORD_ONLY if definition.is_kernel else HELPER_KEYWORD_ONLY
        yield rule, function.args.kwonlyargs[0].lineno
    if function.args.kwarg:
        yield KEYWORD_EXPANSION, function.args.kwarg.lineno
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
                found = INNER_CALL
            case ast.Name(id=name) if name in enclosing:
                found = CLOSURE
        if found:
            yield found, node.lineno


def _rule_for_syntax(node: ast.AST) -> Rule | None:
    match node:
        case ast.Compare(comparators=[ast.Constant(value=None)]):
            return None  # AWS's own kernel library is full of `is None`
        case ast.Compare(ops=operators):
            return IDENTITY if any(isinstance(o, ast.Is | ast.IsNot) for o in operators) else None
        case ast.Tuple(elts=targets, ctx=ast.Store()) | ast.List(elts=targets, ctx=ast.Store()):
            return UNPACKING if any(isinstance(t, ast.Subscript) for t in targets) else None
        case ast.For(target=ast.Tuple() | ast.List()):
            return LOOP_UNPACKING
        case ast.keyword(arg=None):
            return KEYWORD_EXPANSION
        case ast.FormattedValue(format_spec=ast.JoinedStr()):
            return FORMAT_SPECIFIER
    return _RULE_FOR_NODE.get(type(node))


def _rule_for_value(node: ast.AST, definition: Definition) -> Rule | None:
    match node:
        case ast.Dict(keys=keys):
            constants = [key.value for key in keys if isinstance(key, ast.Constant)]
            return None if all(isinstance(key, str) for key in constants) else DICT_KEY
        case ast.Call(func=ast.Name(id="getattr" | "repr")):
            return REFLECTION
        case ast.Call(func=ast.Name(id="list"), args=[ast.Call(func=ast.Name(id="range"))]):
            return LISTED_RANGE
        case ast.Call() if called_name(node) in ("fori_loop", "while_loop"):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return PARTIAL_BODY if "partial" in map(called_name, arguments) else None
        case ast.Call(func=ast.Name(id=name)) if definition.function:
            kind = inspect.unwrap(definition.function).__globals__.get(name)
            if isinstance(kind, type) and not is_library(home_of(kind)):
                bases = {base.__name__ for base in kind.__mro__}
                return None if bases & {"NKIObject", "Enum"} else PLAIN_CLASS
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
