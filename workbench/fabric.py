"""All-reduce across chips, and the links and topologies that it runs on."""

from workbench.analysis.timing.topology import TIERS, Link, Mesh, Ring, Tier, Torus, preset
from workbench.operations.all_reduce import all_reduce

__all__ = ["TIERS", "Link", "Mesh", "Ring", "Tier", "Torus", "all_reduce", "preset"]
