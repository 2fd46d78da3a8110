"""Arguments that several commands take."""

import argparse


def add_checkpoint(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    parser.add_argument("source", metavar=metavar, help="a folder, or the name of a repository on the Hub")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
