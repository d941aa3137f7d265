"""The two ways in which a legacy call ends a kernel without a rule of its own."""

from __future__ import annotations

from typing import NoReturn

from workbench.emulator.machine.cores import OPERAND, stop


def invalid(problem: str) -> NoReturn:
    stop(OPERAND, problem)


def not_emulated(problem: str) -> NoReturn:
    stop("not-emulated", problem, "The legacy compiler may well take it")
