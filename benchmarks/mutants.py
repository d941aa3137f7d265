"""Plants one fault at a time in right kernels, and counts how often `wb.diagnose` names its line.

    python benchmarks/mutants.py KERNELS.py FAULTS_EACH SEED

KERNELS.py defines `CASES`, a list of (file, function's name, arguments, options for `wb.run`).
The reference is the unchanged kernel's output. A mutant counts if it runs and is wrong, and it is
named if the line lies in the statement that was changed, or is the head of the changed loop.
"""

import ast
import copy
import linecache
import random
import runpy
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import workbench as wb
from workbench.studies.diagnosis.diagnose import Case

OPERATORS = {
    "add": "subtract", "subtract": "add", "multiply": "add", "maximum": "minimum", "max": "min",
    "sum": "max", "exp": "square", "rsqrt": "sqrt", "sqrt": "rsqrt", "silu": "gelu",
    "sigmoid": "tanh", "square": "abs", "greater_equal": "greater", "reset_reduce": "reduce",
}  # fmt: skip
SYMBOLS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
TESTS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq}
MOST_ATTEMPTS = 40  # for each fault that is wanted


def altered(node: Any, **fields: Any) -> Any:
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin


def mutations(node: Any, counters: set[str], tiles: set[str]) -> Iterator[tuple[str, Any]]:
    match node:
        case ast.Name(name, ast.Load()) if name in counters:
            yield "counter fixed", ast.Constant(0)
            yield from (("other counter", altered(node, id=o)) for o in sorted(counters - {name}))
        case ast.Name(name, ast.Load()) if name in tiles:
            yield from (("other tensor", altered(node, id=o)) for o in sorted(tiles - {name}))
        case ast.Constant(bool(value)):
            yield "flag", ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (("integer", ast.Constant(value + more)) for more in (1, -1))
        case ast.Constant(float(value)):
            yield "constant", ast.Constant(value * 2 or 1.0)
        case ast.Attribute(_, name) if name in OPERATORS:
            yield "operator", altered(node, attr=OPERATORS[name])
        case ast.BinOp(_, op) if type(op) in SYMBOLS:
            yield "arithmetic", altered(node, op=SYMBOLS[type(op)]())
        case ast.Compare(_, [op]) if type(op) in TESTS:
            yield "comparison", altered(node, ops=[TESTS[type(op)]()])
        case ast.AugAssign(target, _, value):
            yield "accumulation", ast.Assign([target], value)
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), [count]) if name.endswith("range"):
            yield "short loop", altered(node, args=[ast.BinOp(count, ast.Sub(), ast.Constant(1))])
        case ast.Call(_, [first, second, *rest]):
            yield "swap", altered(node, args=[second, first, *rest])
        case ast.Call(_, _, keywords):
            for at, (one, other) in enumerate(pairwise(keywords)):
                pair = altered(one, value=other.value), altered(other, value=one.value)
                yield "swap", altered(node, keywords=[*keywords[:at], *pair, *keywords[at + 2 :]])


def mutants(function: ast.FunctionDef) -> Iterator[tuple[str, range, Any, Any]]:
    nodes: list[Any] = list(ast.walk(function))
    counters = {getattr(n.target, "id", "") for n in nodes if isinstance(n, ast.For)} - {""}
    made = (n for n in nodes if isinstance(n, ast.Assign) and "nl." in ast.unparse(n.value))
    tiles = {getattr(node.targets[0], "id", "") for node in made} - {""}
    for node in nodes:
        if isinstance(node, ast.For | ast.Assign | ast.AugAssign | ast.Expr):
            part = node.iter if isinstance(node, ast.For) else node
            lines = range(node.lineno, (part.end_lineno or 0) + 1)
            for old in ast.walk(part):
                yield from (
                    (kind, lines, old, new) for kind, new in mutations(old, counters, tiles)
                )


def loaded(file: str, name: str, old: Any = None, new: Any = None) -> Any:
    """Its lines keep their numbers, and the diagnosis sees the mutant's own text."""
    lines = linecache.getlines(file).copy()
    if old is not None:
        text = ast.unparse(ast.fix_missing_locations(ast.copy_location(new, old)))
        first, last = lines[old.lineno - 1].encode(), lines[old.end_lineno - 1].encode()
        whole = f"{first[: old.col_offset].decode()}{text}{last[old.end_col_offset :].decode()}"
        lines[old.lineno - 1 : old.end_lineno] = [whole, *["\n"] * (old.end_lineno - old.lineno)]
    place = f"<mutant {time.monotonic_ns()}>"
    linecache.cache[place] = 0, None, lines, place
    exec(compile("".join(lines), place, "exec"), names := {"__name__": "mutant"})
    return names[name]


def main(cases: str, each: int, seed: int) -> None:
    places = Counter[int]()
    for file, name, args, options in runpy.run_path(cases)["CASES"]:
        draw, tree = random.Random(f"{seed} {name}"), ast.parse("".join(linecache.getlines(file)))
        right = loaded(file, name)
        expected = wb.run(right, *args, **options).output
        assert wb.diagnose(right, *args, reference=expected, **options).cause is None
        by_kind = defaultdict(list)
        function = next(n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == name)
        for mutant in mutants(function):
            by_kind[mutant[0]].append(mutant)
        found = 0
        for _ in range(MOST_ATTEMPTS * each):
            if found == each or not (kinds := [kind for kind in by_kind if by_kind[kind]]):
                break
            own = by_kind[draw.choice(kinds)]
            kind, lines, old, new = own.pop(draw.randrange(len(own)))
            try:
                kernel = loaded(file, name, old, new)
                if Case(kernel, args, options, expected, None, None).verdict.correct:
                    continue
            except Exception:  # it does not run, and so has its own message
                continue
            start = time.process_time()
            d = wb.diagnose(kernel, *args, reference=expected, **options)
            place = next((at for at, s in enumerate(d.suspects, 1) if s.line in lines), 0)
            found, places[place] = found + 1, places[place] + 1
            change = f"{ast.unparse(old)[:50]} -> {ast.unparse(new)[:50]}"
            seconds = time.process_time() - start
            print(f"place {place}, {seconds:4.1f} s, {name}:{lines[0]}, {kind}: {change}")
            for suspect in d.suspects[:3] if place != 1 else ():
                print(f"    {suspect.line}: {suspect.reason[:150]}", flush=True)
    three = places[1] + places[2] + places[3]
    print(
        f"of {places.total()} faults, {places[1]} are named first, and {three} in the first three"
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
