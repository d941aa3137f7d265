"""Write a built-in kernel as a package of its own, which needs only `nki` and NumPy.

The package is FOLDER/KERNEL. One that is already there is never replaced.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", choices=("rng", "segment_sum", "gemm"))
    parser.add_argument("folder", type=Path, help="where the package goes; it is made if need be")


def run(arguments: argparse.Namespace) -> int:
    from workbench.operations.export import export

    package = export(arguments.kernel, arguments.folder.expanduser())
    print(f"wrote {package}. With {package.parent} on the path, `import {package.name}` loads it")
    return 0
