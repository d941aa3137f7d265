"""Python that a simulator runs, but that NKI's parser or the legacy compiler does not take.

That parser reads the kernel up to NKI 0.6, and in 0.7 under NKI_COMPILER_FRONTEND=custom.

It traces a loop's body once, with a symbol for the counter. So a loop, or a branch on a counter,
is a block of the compiled program, and what is created in the block ends with it.
"""

import ast
import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe
from workbench.analysis.source import Definition, Sources, called_name, kernel_definitions
from workbench.core.findings import Finding, Stack
from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.user_code import home_of, is_library
from workbench.core.rules import RULES
from workbench.core.trace import Buffer, Instruction, Trace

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


_KEPT_LOOPS = ("range", "affine_range", "sequential_range")  # only static_range is unrolled
_CREATORS = ("ndarray", "zeros", "ones", "full", "memset", "load")
_CONTAINERS = (ast.List, ast.ListComp, ast.Tuple, ast.Dict, ast.DictComp)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare)


class _Block(NamedTuple):
    file: str
    kind: str
    header: int
    lines: range


def _lines(statements: Sequence[ast.stmt]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def _passed_over(tree: ast.Module, switches: Mapping[str, Any]) -> Iterator[ast.AST]:
    """What stands in a branch that an argument of the kernel has turned off."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp) and (name := ast.unparse(node.test)) in switches:
            side = node.orelse if switches[name] else node.body
            for part in side if isinstance(side, list) else [side]:
                yield from ast.walk(part)


class _Outline:
    """One file's blocks, and the faults in its text."""

    def __init__(self, file: str, tree: ast.Module, switches: Mapping[str, Any]) -> None:
        self._file, self._passed_over = file, set(_passed_over(tree, switches))
        self.block_at: dict[int, _Block] = {}  # the innermost
        self.curved_masks: list[range] = []
        self.misuses: dict[tuple[int, str], _Block] = {}  # of a counter: its line, and the rule
        self._lists: set[str] = set()  # the names that now hold a Python list, tuple or dict
        self.copies: set[int] = set()  # lines with nl.copy of a whole tile
        self.annotations: dict[int, tuple[int, ...]] = {}
        self._walk(tree.body, {})

    def _walk(self, statements: Sequence[ast.stmt], symbols: dict[str, bool]) -> None:
        """`symbols` has the names that hold a counter's formula, and whether it is affine."""
        for statement in statements:
            match statement:
                case ast.For(target=ast.Name(id=name)) if (
                    called_name(statement.iter) in _KEPT_LOOPS
                ):
                    self._enter("loop", statement, statement.body, {**symbols, name: True})
                case ast.For(target=target):
                    bound = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
                    self._walk(statement.body, {k: v for k, v in symbols.items() if k not in bound})
                case ast.If(test=test) if _is_affine(test, symbols) is not None:
                    for branch in filter(None, (statement.body, statement.orelse)):
                        self._enter("branch", statement, branch, dict(symbols))
                case ast.FunctionDef() | ast.ClassDef():
                    self._lists -= {n.arg for n in ast.walk(statement) if isinstance(n, ast.arg)}
                    self._walk(statement.body, {})
                case ast.If() | ast.While() | ast.With() | ast.Try():
                    self._walk([*statement.body, *getattr(statement, "orelse", ())], symbols)
                case _:
                    self._read(statement, symbols)

    def _enter(
        self, kind: str, header: ast.stmt, body: Sequence[ast.stmt], symbols: dict[str, bool]
    ) -> None:
        block = _Block(self._file, kind, header.lineno, _lines(body))
        self.block_at |= dict.fromkeys(block.lines, block)
        self._walk(body, symbols)

    def _wants_numbers(self, node: ast.AST) -> tuple[str, list[ast.expr]]:
        """The parts of `node` where a symbol will not do, and the rule that says so."""
        match node:
            case ast.Call(func=ast.Name(id="min" | "max"), args=numbers):
                return "legacy-min-of-counter", numbers
            case ast.Subscript(value=ast.Name(id=name), slice=index) if name in self._lists:
                return "legacy-list-at-counter", [index]
            case (
                ast.Slice(lower=None | ast.Constant(), upper=ast.expr() as size)
                | ast.Slice(lower=ast.expr() as size, upper=None | ast.Constant())
                | ast.Call(func=ast.Attribute(attr="ds"), args=[_, size])
                | ast.Call(func=ast.Attribute(attr="arange"), args=[size])
            ):
                return "legacy-size-from-counter", [size]
        return "", []

    def _read(self, statement: ast.stmt, symbols: dict[str, bool]) -> None:
        for node in ast.walk(statement):
            is_mask = isinstance(node, ast.keyword) and node.arg == "mask"
            if is_mask and _is_affine(node.value, symbols) is False:  # type: ignore[attr-defined]
                self.curved_masks.append(_lines([statement]))
            rule, parts = self._wants_numbers(node)
            if any(_is_affine(part, symbols) is not None for part in parts):
                line = parts[0].lineno
                if line in self.block_at and node not in self._passed_over:
                    self.misuses[line, rule] = self.block_at[line]
            if isinstance(node, ast.Call) and called_name(node) == "copy":
                given = [*node.args, *(k.value for k in node.keywords if k.arg == "src")]
                self.copies.update(node.lineno for part in given if isinstance(part, ast.Name))
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                for target, value in zip(names, values, strict=False):
                    self._read(ast.copy_location(ast.Assign([target], value), statement), symbols)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                if called_name(value) == "loop_reduce":  # its result is meant for after the loop
                    for line in _lines([statement]):
                        self.block_at.pop(line, None)
                is_list = isinstance(getattr(value, "left", value), _CONTAINERS)
                (self._lists.add if is_list else self._lists.discard)(name)
                if (affine := _is_affine(value, symbols)) is None:
                    symbols.pop(name, None)
                else:
                    symbols[name] = affine
            case ast.AnnAssign(annotation=ast.Subscript(value=kind, slice=ast.Tuple(elts=sizes))):
                numbers = [size.value for size in sizes if isinstance(size, ast.Constant)]
                is_shape = ast.unparse(kind).endswith("tensor") and len(numbers) == len(sizes)
                if is_shape and statement.value and called_name(statement.value) in _CREATORS:
                    self.annotations[statement.value.lineno] = tuple(numbers)  # type: ignore[arg-type]


def _is_affine(node: ast.AST, symbols: dict[str, bool]) -> bool | None:
    """Whether a formula is affine in the counters, or None if it has none."""
    if isinstance(node, ast.Name):
        return symbols.get(node.id)
    if called_name(node) == "program_id":
        return True
    if not isinstance(node, _ARITHMETIC):
        return None
    parts = [_is_affine(part, symbols) for part in ast.iter_child_nodes(node)]
    counted = [part for part in parts if part is not None]
    operator = node.op if isinstance(node, ast.BinOp) else None
    curves = isinstance(operator, ast.Mod) or (isinstance(operator, ast.Mult) and len(counted) > 1)
    return all(counted) and not curves if counted else None


def check_legacy_source(run: CheckedRun) -> Iterator[Finding]:
    trace, found = run.trace, Breaches(run)
    sources = Sources(trace.sources)
    outline = functools.cache(lambda file: _Outline(file, sources.tree(file), run.given))

    @functools.cache
    def blocks_around(stack: Stack) -> list[_Block]:
        return [block for file, line in stack if (block := outline(file).block_at.get(line))]

    @functools.cache
    def left_behind(made: Stack, used: Stack) -> _Block | None:
        for block in blocks_around(made):
            if not any(file == block.file and line in block.lines for file, line in used):
                return block
        return None

    for instruction in trace.instructions:
        for region in instruction.regions:
            block = left_behind(region.buffer.stack, instruction.stack)
            if block and found.is_new("legacy-tensor-out-of-scope", instruction):
                where = f"the {block.kind} of line {block.header}"
                found.explain(f"{describe(region.buffer, instruction.file)} ends with {where}")
        file, line = instruction.stack[0]
        is_curved = any(line in lines for lines in outline(file).curved_masks)
        if is_curved and found.is_new("legacy-mask-on-curved-counter", instruction):
            found.explain("this mask is not affine in the loop counters")
    for buffer in trace.buffers:
        if buffer.space == "shared_hbm" and buffer.role == "local":
            blocks = blocks_around(buffer.stack)
            where = f"the {blocks[0].kind} of line {blocks[0].header}" if blocks else ""
            where = where or _helper_around(buffer, trace, sources)
            if where and found.is_new("legacy-nested-shared-hbm", buffer):
                found.explain(f"this tensor is created inside {where}")
    _check_annotations(trace, outline, found)
    _check_copies(trace, outline, found)
    yield from found
    reached = {place for stack in {instruction.stack for instruction in trace} for place in stack}
    for file in sorted({file for file, _ in reached}):
        for (line, rule), block in outline(file).misuses.items():
            if any((file, inside) in reached for inside in block.lines):
                problem = "this needs the value of a counter, which the compiler keeps as a symbol"
                yield from RULES[rule].broken(trace, problem, [(file, line)])


def _check_copies(trace: Trace, outline: Callable[[str], _Outline], found: Breaches) -> None:
    copies_of: dict[Buffer, list[Instruction]] = defaultdict(list)
    outdated: dict[Buffer, Instruction] = {}
    for instruction in trace.instructions:
        for region in instruction.reads if outdated else ():
            if (copy := outdated.get(region.buffer)) and found.is_new(
                "legacy-copy-follows-source", copy
            ):
                found.explain("the source changes before this copy is read, and the copy may too")
        for region in instruction.writes if copies_of else ():
            outdated |= {copy.writes[0].buffer: copy for copy in copies_of.pop(region.buffer, ())}
        if instruction.traits.copies and instruction.line in outline(instruction.file).copies:
            source, result = instruction.reads[0], instruction.writes[0]
            is_alike = (source.dtype, source.buffer.space) == (result.dtype, result.buffer.space)
            if is_alike and source.covers_buffer and result.covers_buffer:
                copies_of[source.buffer].append(instruction)


def _helper_around(buffer: Buffer, trace: Trace, sources: Sources) -> str:
    """A function with a decorator may be a kernel itself, which a plain wrapper only launches."""
    inner, *callers = (sources.around(file, line) for file, line in buffer.stack)
    if not isinstance(inner, ast.FunctionDef) or inner.decorator_list:
        return ""
    is_helper = any(
        getattr(caller, "name", None) == trace.kernel != inner.name for caller in callers
    )
    return f"the helper {inner.name}" if is_helper else ""


def _check_annotations(trace: Trace, outline: Callable[[str], _Outline], found: Breaches) -> None:
    made: dict[Stack, list[Buffer]] = defaultdict(list)
    for buffer in trace.buffers:
        if buffer.role == "local" and buffer.line in outline(buffer.file).annotations:
            made[buffer.stack].append(buffer)
    for first, *others in made.values():
        stated = outline(first.file).annotations[first.line]
        # Of a tensor with blocks, the trace has the shape of one.
        fits = any(stated[-len(b.shape) :] == b.shape for b in (first, *others))
        if not fits and found.is_new("legacy-annotated-shape", first):
            found.explain(
                f"the annotation says {list(stated)}, but the shape is {list(first.shape)}"
            )
