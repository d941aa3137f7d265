"""Compare the latency model with published device timings.

The timings are of other people's kernels. The modelled times are stored ones, unless --outside
names checkouts to run. Exits with 1 if the median error passes 20%.
"""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--outside",
        metavar="FOLDER",
        help="run other people's kernels as written, from your checkouts in FOLDER: takes minutes",
    )
    parser.add_argument("--plot", metavar="FILE", help="also save a picture, such as a .png file")


def run(arguments: argparse.Namespace) -> int:
    from workbench.studies.validation import validate

    report = validate(outside=arguments.outside)
    print(report)
    if arguments.plot:
        from workbench.display.plots.studies import validation

        validation(report).savefig(arguments.plot)
    return 0 if report.ok else 1
