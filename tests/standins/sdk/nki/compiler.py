from dataclasses import dataclass
from enum import Enum

Allocation = Enum("Allocation", "COLORING LINEAR LATER", module=__name__)


@dataclass(frozen=True)
class CompileConfig:
    allocation: Allocation = Allocation.COLORING
    scheduling: bool = False
    later_option: int = 0
