"""Write a checkpoint as a folder that loads without this package."""

import argparse
import signal
import sys

from ..conversion_scripts.convert import convert
from ..conversion_scripts.layouts.llama import TARGETS
from ..conversion_scripts.precision import DTYPES
from ..conversion_scripts.writer import SHARD_BYTES
from .arguments import add_checkpoint, positive_integer

MEGABYTE = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser, "SRC")
    parser.add_argument("destination", metavar="DST", help="the folder to make")
    parser.add_argument("--to", choices=TARGETS, help="the family that a Llama checkpoint becomes")
    parser.add_argument("--dtype", choices=DTYPES, help="the type of unpacked weights (default: as stored)")
    parser.add_argument("--unpack", action="store_true", help="expand MXFP4 and FP8 weights")
    parser.add_argument("--quantize", choices=["fp8"], help="store projections and experts in 8 bits")
    parser.add_argument("--overwrite", action="store_true", help="replace a model at DST")
    parser.add_argument(
        "--shard-mb", type=positive_integer, default=SHARD_BYTES // MEGABYTE, help="file size (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    options = {
        name: getattr(arguments, name) for name in ("to", "dtype", "unpack", "quantize", "overwrite", "revision")
    }
    # A `kill` then clears up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        folder = convert(arguments.source, arguments.destination, shard_bytes=arguments.shard_mb * MEGABYTE, **options)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"Wrote {folder}", file=sys.stderr)
    return 0
