"""Write the Triton kernels as a repository for the `kernels` library."""

import argparse
import sys

from ..hub_kernels.hub.repository import build_kernel_repository


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DST", help="a new or empty folder")


def run(arguments: argparse.Namespace) -> int:
    build_kernel_repository(arguments.destination)
    print(f"Wrote {arguments.destination}", file=sys.stderr)
    return 0
