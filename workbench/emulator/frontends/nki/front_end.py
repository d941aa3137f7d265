"""`nki` as the machine sees it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core.findings import Finding
from workbench.core.rules import Rule
from workbench.core.trace import Buffer
from workbench.emulator.frontends.nki.signatures import as_written, mend_arguments
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores.front_end import FrontEnd
from workbench.emulator.machine.cores.running import report

LIST_ARGUMENT = Rule(
    "list-argument", "wont-compile", "An argument of the kernel is a list", "Pass a tuple"
)
PRIVATE_OUTPUT = Rule(
    "private-output",
    "wont-compile",
    "The kernel returns a tensor that is not in shared HBM",
    "An output must be allocated with buffer=nl.shared_hbm",
)


class NkiFrontEnd(FrontEnd):
    tensor_type = NkiTensor

    def check_argument(self, value: Any, name: str) -> None:
        if type(value) is list and name.isidentifier():
            report(LIST_ARGUMENT, f"argument {name} is a list, which needs NKI 0.7")

    def check_output(self, buffer: Buffer) -> list[Finding]:
        if buffer.space == "shared_hbm":
            return []
        problem = f"the kernel returns this tensor, which is in {buffer.space}"
        return [PRIVATE_OUTPUT.finding(problem, buffer.stack)]

    def as_written(self, op: str) -> str:
        return as_written(op)

    def mend_arguments(
        self, op: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        return mend_arguments(f"nisa.{op}", signature, args, kwargs)
