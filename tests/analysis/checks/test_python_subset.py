import functools
import linecache
import textwrap

import numpy as np
import pytest

from tests.analysis.checks.support import X, findings, load, only, store

import nki
import nki.isa as nisa
import nki.language as nl


def cell(body, signature="x"):
    """A kernel as IPython defines one: its source is in `linecache`, and in no file."""
    source = f"def kernel({signature}):  # fault\n{textwrap.indent(body, '    ')}\n"
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"__name__": "__main__", "Plain": Plain, "Derived": Derived}
    exec(compile(source, name, "exec"), namespace)
    return namespace["kernel"]


class Plain:
    pass


class Derived(nl.NKIObject):
    pass


# The outcomes are for NKI 0.3, 0.4, 0.5, 0.6, and 0.7 with its parser: error, warning or none.
@pytest.mark.parametrize(
    ("body", "outcomes", "twin"),
    [
        ("sizes = [n for n in x.shape]", "eeeee", "sizes = list(x.shape)"),
        ("size = sum(n for n in x.shape)", "eeeee", "size = len(x.shape)"),
        ("def inner():\n    pass", "eee--", "pass"),
        ("f = lambda: 1", "eeeee", "f = len"),
        ("s = [0, 0]; s[0], s[1] = x.shape", "wwwww", "a, b = x.shape"),
        ("for i, n in enumerate(x.shape):\n    pass", "--eee", "for n in x.shape:\n    pass"),
        ("flag = x.shape is True", "wwww-", "flag = x is not None"),
        ("try:\n    pass\nfinally:\n    pass", "eeeee", "assert x.shape"),
        ("if not x.shape: raise ValueError", "eeeee", "assert x.shape, 'empty'"),
        ("import math", "eeeee", "pass"),
        ("global total", "wwwww", "total = 0"),
        ("class Inner:\n    pass", "wwwww", "Derived()"),
        ("Plain()", "eeeee", "Derived()"),
        ("del x", "wwwww", "x = None"),
        ("match x.shape:\n    case _: pass", "wwwww", "if x.shape:\n    pass"),
        ("sizes = {1, 2}", "wwwww", "sizes = [1, 2]"),
        ("text = f'{x.shape[0]:04d}'", "wwwww", "text = f'{x.shape[0]}'"),
        ("rows = {128: 1}[x.shape[0]]", "eeeee", "rows = {'tall': 1}['tall']"),
        ("getattr(x, 'shape')", "---ee", "if not x.shape:\n    getattr(x, 'shape')"),
        ("dict(**{'a': 1})", "---ee", "dict(a=1)"),
        ("rows = list(range(2))", "---ww", "rows = [0, 1]"),
    ],
)
def test_each_construct_by_version(body, outcomes, twin, monkeypatch):
    first, newline, rest = body.partition("\n")
    kernel = cell(f"{first}  # fault{newline}{rest}")
    assert findings(kernel, X, nki_version="0.7") == []
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    for version, outcome in zip(("0.3", "0.4", "0.5", "0.6", "0.7"), outcomes, strict=True):
        found = findings(kernel, X, nki_version=version)
        if outcome == "-":
            assert found == []
        else:
            finding = only(found, "wont-compile", {"e": "error", "w": "warning"}[outcome])
            assert version in finding.message and finding.evidence
        assert findings(cell(twin), X, nki_version=version) == []


def test_a_nested_def_may_be_a_loop_s_body_but_may_not_be_called(monkeypatch):
    def kernel(x):
        def body(i):
            load(x)

        body(0)  # fault

    def twin(x):
        def body(i):
            load(x)

        nl.fori_loop(0, 2, body)

    assert findings(kernel, X, nki_version="0.7") == []
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    for version in ("0.6", "0.7"):
        only(findings(kernel, X, nki_version=version), "wont-compile", "error")
        assert findings(twin, X, nki_version=version) == []


def test_a_loop_s_body_may_not_be_a_partial():
    def kernel(x):
        nl.fori_loop(0, 2, functools.partial(reload, x))  # fault

    def twin(x):
        def body(i):
            reload(x, i)

        nl.fori_loop(0, 2, body)

    only(findings(kernel, X, nki_version="0.6"), "wont-compile", "warning")
    assert findings(twin, X, nki_version="0.6") == findings(kernel, X, nki_version="0.7") == []


def reload(x, i):
    load(x)


def test_a_kernel_factory_may_share_modules_but_no_values(monkeypatch):
    import nki.language as language

    by = 2.0

    def kernel(x):
        return store(language.multiply(load(x), by))  # fault

    def twin(x, by):
        return store(language.multiply(load(x), by))

    assert findings(kernel, X, nki_version="0.7") == []
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    only(findings(kernel, X, nki_version="0.7"), "wont-compile", "error")
    assert findings(twin, X, by, nki_version="0.7") == []


def scaled(x, *, by=1):  # fault
    return x


def test_a_star_in_a_helper_s_signature(monkeypatch):
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    kernel = cell("helper(x)", "x, helper")
    found = findings(kernel, X, scaled, nki_version="0.7")
    assert "Sources differ" in only(found, "wont-compile", "warning").message


def test_a_star_in_the_kernel_s_signature():
    kernel = cell("pass", "x, *, scale=1")
    only(findings(kernel, X, nki_version="0.6"), "wont-compile", "error")
    assert findings(kernel, X, nki_version="0.7") == []


def sizes(x):
    return [n + 1 for n in x.shape]  # fault


def zero(tile):
    [nisa.memset(tile, 0) for _ in range(1)]  # fault
    nisa.memset(tile, 0)


class Tiling(nl.NKIObject):
    def used(self, x):
        return sizes(x)

    def for_the_host(self):
        return [1 for _ in range(2)]


@nki.jit
def decorated(x):
    return sizes(x)


BOUND = functools.partial(sizes)


def test_helpers_are_followed_however_they_are_reached():
    def through_a_method(x):
        Tiling().used(x)

    def through_a_kernel(x):
        decorated(x)

    def through_a_partial(x):
        BOUND(x)

    def through_a_closure(x):
        through_a_method(x)

    def through_an_argument(x, helper=zero):
        helper(load(x))

    for kernel in (
        through_a_method,
        through_a_kernel,
        through_a_partial,
        through_a_closure,
        through_an_argument,
    ):
        only(findings(kernel, X, nki_version="0.3"), "wont-compile", "error")


def test_host_code_libraries_and_shadowed_names_are_left_alone():
    shapes = [n * 1 for n in X.shape]

    def kernel(x):
        sizes = np.prod(shapes)
        assert sizes and textwrap.dedent("x")
        return store(load(x))

    assert findings(kernel, X, nki_version="0.3") == []


def test_a_kernel_without_source_runs_and_says_that_it_was_not_checked():
    namespace = {}
    exec("def kernel(x):\n    return x", namespace)
    assert [f.code for f in findings(namespace["kernel"], X, nki_version="0.3")] == ["not-checked"]


def test_a_helper_that_is_passed_in_is_read_even_if_it_issues_nothing():
    def sizes():
        return [2 * n for n in (1, 2)]  # fault

    class Plan(nl.NKIObject):
        def sizes(self):
            return [2 * n for n in (1, 2)]  # fault

    def with_a_function(x, helper):
        helper()

    def with_a_default(x, helper=sizes):
        helper()

    def with_an_object(x, plan):
        plan.sizes()

    for kernel, *passed in [(with_a_function, sizes), (with_a_default,), (with_an_object, Plan())]:
        only(findings(kernel, X, *passed, nki_version="0.3"), "wont-compile", "error")


def test_source_that_was_broken_after_loading_is_not_passed_in_silence():
    kernel = cell("sizes = [n for n in x.shape]  # to be edited")
    name = kernel.__code__.co_filename
    linecache.cache[name] = 12, None, ["def kernel(\n"], name
    with pytest.warns(RuntimeWarning, match="no longer valid Python"):
        findings(kernel, X, nki_version="0.3")
