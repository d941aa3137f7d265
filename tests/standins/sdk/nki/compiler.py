from dataclasses import dataclass
from enum import Enum

Allocation = Enum("Allocation", "COLORING LINEAR", module=__name__)


@dataclass(frozen=True)
class CompileConfig:
    allocation: Allocation = Allocation.COLORING
    scheduling: bool = False
