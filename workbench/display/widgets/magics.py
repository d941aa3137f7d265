"""The `%%kernel` magic: define a kernel in a cell, and see whether it is right."""

import ast
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from workbench.core.findings import Finding, FindingList, KernelError, count_findings, short_place
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.user_code import package_of
from workbench.core.showable import Card, Showable, Unprinted, as_text, badge, quiet
from workbench.runners.rebind import jit_parts
from workbench.runners.run import Run
from workbench.studies.correctness import Verdict, first_store
from workbench.studies.diagnosis.diagnose import Case, Diagnosis, explanation

_USUAL_IMPORTS = {"np": "numpy", "nki": "nki", "nl": "nki.language", "nisa": "nki.isa"}
_INHERITED = (
    "This ran as a legacy kernel, with names that another cell imported from neuronxcc.nki. "
    "To check a port, import nki, nki.language and nki.isa in this cell."
)


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(KernelMagics)


@dataclass(frozen=True, repr=False)
class Outcome(Showable):
    """What a `%%kernel` cell shows, and leaves in `_`. `run` is None if the kernel stopped."""

    kernel: str
    run: Run | None
    findings: list[Finding]
    verdict: Verdict | None = None
    notes: Sequence[str] = ()  # such as how to go ahead regardless of the error that stopped it
    diagnosis: Diagnosis | None = None  # of a wrong output, if that was quick to make

    @property
    def correct(self) -> bool | None:
        """None if there was no reference."""
        if self.run is None:
            return False
        return None if self.verdict is None else self.verdict.correct

    def __repr__(self) -> str:
        if self.run is None:
            return str(self._card())
        why = self.diagnosis
        cause = why and f"cause: {why.cause}, at {short_place(why.file, why.line)}"
        return as_text([self.verdict, *self.notes, cause, self.run])

    def _card(self) -> Card:
        if self.run is None:
            note = "stopped", Unprinted(f", with {count_findings(self.findings)}")
            parts = FindingList(self.findings), *self.notes
            return Card(self.kernel, *parts, note=note, tone="error")
        card, verdict = self.run._card(), self.verdict
        summary, findings = card.parts
        result: list[object] = []
        if verdict is not None:
            label = badge("right", "good") if verdict.correct else badge("wrong", "error")
            result.append((label, " ", verdict.message))
            if not self.diagnosis and (store := first_store(self.run, verdict)):
                result += [store, quiet("For the cause, pass the same arguments to wb.diagnose.")]
        details = explanation(self.diagnosis) if self.diagnosis else findings
        tone = "error" if self.correct is False else card.tone
        return Card(card.title, result, *self.notes, summary, details, note=card.note, tone=tone)


@magics_class
class KernelMagics(Magics):
    @no_var_expand
    @cell_magic
    def kernel(self, line: str, cell: str) -> Outcome | None:
        """Define a kernel, run it on example inputs, and compare it with a NumPy reference.

        %%kernel x, tile=512, reference=softmax_numpy, target="trn2"

        The line holds the arguments of `wb.run` after the kernel, as Python. It may also set
        `reference` (a function of the same arguments, or the expected output), `rtol`, `atol`
        and `kernel`. The kernel is otherwise the cell's last `@nki.jit` function, or its last
        function. With an empty line the cell is only defined. `np`, `nki`, `nl` and `nisa` are
        imported unless those names are taken.
        """
        try:
            with brief_interrupts():
                return self._define_and_run(_parse_line(line), cell)
        except Exception as error:
            users = _from_users_code(error.__traceback__)
            # A refused argument says all in its message. Any other error of ours is a bug.
            if users or isinstance(error, ValueError | TypeError | SyntaxError):
                error.__traceback__ = users
            raise

    def _define_and_run(self, call: ast.Call, cell: str) -> Outcome | None:
        assert self.shell is not None
        namespace = self.shell.user_ns
        for alias, module in _USUAL_IMPORTS.items():
            namespace.setdefault(alias, importlib.import_module(module))
        defined = self._define(cell)
        if not call.args and not call.keywords:
            return None

        call.func = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
        args, kwargs = eval(compile(ast.Expression(call), "<%%kernel line>", "eval"), namespace)
        kernel = kwargs.pop("kernel", None) or _last_kernel(defined, kwargs.get("reference"))
        comparison = {name: kwargs.pop(name, None) for name in ("reference", "rtol", "atol")}
        try:
            case = Case(kernel, args, kwargs, **comparison)
        except KernelError as error:
            name, notes = getattr(kernel, "__name__", "kernel"), getattr(error, "__notes__", ())
            return Outcome(name, None, error.findings, notes=notes)
        run = case.run
        notes = [_INHERITED] if run.nki_version == LEGACY and "neuronxcc" not in cell else []
        return Outcome(run.kernel, run, run.findings, case.verdict, notes, case.quick_diagnosis())

    def _define(self, cell: str) -> list[Any]:
        """Run the cell as IPython would, and return the functions that it defines."""
        assert self.shell is not None
        source = "\n" + cell  # the magic is the cell's first line
        file = self.shell.compile.cache(
            source, self.shell.displayhook.prompt_count, raw_code=source
        )
        # Not ast.parse, whose frame would show above a syntax error.
        tree = compile(source, file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        namespace = self.shell.user_ns
        exec(self.shell.compile(tree, file, "exec"), namespace)
        names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
        return [namespace[name] for name in names if name in namespace]


def _from_users_code(frames: TracebackType | None) -> TracebackType | None:
    """Without the frames of ours that lead to a typo in the kernel or the reference."""
    while frames and package_of(frames.tb_frame.f_globals.get("__name__", "")) == "workbench":
        frames = frames.tb_next
    return frames


def _parse_line(line: str) -> ast.Call:
    try:
        call = ast.parse(f"run({line}\n)", mode="eval").body
    except SyntaxError:
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise UsageError(
            "%%kernel takes the kernel's arguments as in a Python call, such as "
            f"`%%kernel x, tile=512, reference=expected`, not `{line.strip()}`"
        )
    return call


def _last_kernel(defined: list[Any], reference: Any) -> Any:
    functions = [function for function in defined if function is not reference]
    if not functions:
        raise UsageError("this %%kernel cell defines no function to run")
    return ([function for function in functions if jit_parts(function)] or functions)[-1]
