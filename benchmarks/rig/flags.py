"""The flags that several benchmarks take."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from clique_client._cli.sizes import parse_size
from clique_proto.layout import MAX_RANKS
from rig.collectives import COLLECTIVES

_SURVEY_SIZES = "4K,1M,64M"


def base_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags of every benchmark."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("-n", "--ranks", type=_ranks, default=2, help="number of ranks")
    parser.add_argument("--json", type=_writable, metavar="FILE", help="write the results here too")
    return parser


def comparison_parser(
    description: str | None, *, sizes: str, peers: Sequence[str], seconds: float
) -> argparse.ArgumentParser:
    """A parser for a benchmark that runs Clique beside its peers."""
    parser = base_parser(description)
    add_sizes(parser, sizes)
    parser.add_argument(
        "--peers", type=names_from(peers), default=",".join(peers), help="whom to compare with"
    )
    add_seconds(parser, seconds)
    return parser


def parse_with_collectives(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add `--collective` to a comparison's parser, and parse the command line."""
    first_peer = parser.get_default("peers").split(",")[0]
    parser.add_argument(
        "--collective",
        type=_collectives,
        default="all_reduce",
        help=f"'all', or some of {', '.join(COLLECTIVES)}, with commas. Unless it is all_reduce "
        f"alone, the defaults become --sizes {_SURVEY_SIZES} --peers {first_peer}",
    )
    options = parser.parse_args()
    if options.collective != ["all_reduce"]:
        parser.set_defaults(sizes=_SURVEY_SIZES, peers=first_peer)
        options = parser.parse_args()
        if max(options.sizes) < 4 * options.ranks:
            parser.error("some size must hold a float32 for each rank")
    return options


def add_sizes(parser: argparse.ArgumentParser, default: str) -> None:
    """Add `--sizes`, a list of byte counts of float32 messages."""
    parser.add_argument("--sizes", type=_sizes, default=default, help="message sizes, with commas")


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="the arrays' place"
    )


def add_mps(parser: argparse.ArgumentParser) -> None:
    """Add `--mps`."""
    parser.add_argument("--mps", action="store_true", help="run under a private MPS server")


def add_seconds(parser: argparse.ArgumentParser, default: float) -> None:
    """Add `--seconds`."""
    text = "time to spend on each contender at each size"
    parser.add_argument("--seconds", type=_seconds, default=default, help=text)


def names_from(choices: Sequence[str]) -> Callable[[str], list[str]]:
    """The type of a flag that takes some of `choices`, with commas between."""

    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(filter(None, text.split(","))))
        for name in chosen:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return chosen

    return names


def positive(text: str) -> int:
    """The type of a flag that takes a count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _collectives(text: str) -> list[str]:
    chosen = list(COLLECTIVES) if text == "all" else names_from(COLLECTIVES)(text)
    if not chosen:
        raise argparse.ArgumentTypeError("name a collective, or 'all'")
    return chosen


def _ranks(text: str) -> int:
    if not 2 <= positive(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"a benchmark takes 2 to {MAX_RANKS} ranks, not {text}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0")
    return seconds


def _sizes(text: str) -> list[int]:
    try:
        sizes = [parse_size(part) for part in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    for size in sizes:
        if size == 0 or size % 4:
            raise argparse.ArgumentTypeError(f"{size} bytes is not one or more whole float32s")
    return sizes


def _writable(text: str) -> Path:
    # Checked now, so that a long run does not end with nowhere to put its results.
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file name in an existing directory")
    return path
