"""The kinds of value that flags take. Each function reads one, or says what it should be."""

import argparse
import contextlib
import math
from typing import Callable, Collection, Dict, List, Optional, Tuple, Union

from gradwire.compression.catalog import NAMES, describe_names
from gradwire.errors import UsageError, did_you_mean
from gradwire.estimators import catalog
from gradwire.jobs.comparison import MOST_ROWS, MOST_SEEDS, Row
from gradwire.user_code import Reference, is_reference


def whole_number(least: int, most: Optional[int] = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= (most or 2**31 - 1):
                return int(text)
        limits = f"from {least} to {most or '2^31 - 1'}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")

    return parse


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")


def name_among(known: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in known:
            guess = did_you_mean(text.lower(), known)
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(known)}.{guess}")
        return text.lower()

    return parse


def model(text: str) -> str:
    try:
        return catalog.locate(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def compressor(text: str) -> str:
    if not is_reference(text):
        if text.lower() not in NAMES:
            raise argparse.ArgumentTypeError(f"{text!r} is unknown.{describe_names(text.lower())}")
        return text.lower()
    reference = Reference.parse(text)
    try:
        if not reference.name:
            raise UsageError(f"{text} names no class. Write {text}:Class.")
        return str(reference.located())
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def compressors(text: str) -> List[str]:
    """Each a name, with a ratio of its own if need be."""
    rows: Dict[str, Row] = {}
    for word in filter(None, map(str.strip, text.split(","))):
        try:
            row = Row.parse(word)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        row = row._replace(compressor=compressor(row.compressor))
        if rows.setdefault(row.name.lower(), row) != row:
            raise argparse.ArgumentTypeError(f"two would be called {row.name}. Rename a class")
    if not 0 < len(rows) <= MOST_ROWS:
        raise argparse.ArgumentTypeError(f"name 1 to {MOST_ROWS}, as in none,topk,topk@0.001")
    return list(map(str, rows.values()))


def seeds(text: str) -> Union[int, List[int]]:
    """How many; or with a comma, which."""
    if "," not in text:
        return whole_number(1, MOST_SEEDS)(text)
    listed = list(dict.fromkeys(map(whole_number(0), filter(str.strip, text.split(",")))))
    if not 0 < len(listed) <= MOST_SEEDS:
        raise argparse.ArgumentTypeError(f"list 1 to {MOST_SEEDS} seeds, as in 1,5,7")
    return listed


def loss_scale(text: str) -> Union[str, float]:
    if text.lower() in ("dynamic", "none"):
        return text.lower()
    with contextlib.suppress(argparse.ArgumentTypeError):
        return positive_number(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not dynamic, none or a number above 0")


def assignment(text: str) -> Tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in learning_rate=0.001")
    return key.strip().replace("-", "_"), value.strip()


def sweep(text: str) -> Tuple[str, List[str]]:
    key, _, values = text.partition("=")
    parts = [value.strip() for value in values.split(",")]
    if not key.strip() or not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like learning_rate=0.001,0.003")
    return key.strip().replace("-", "_"), parts


def checkpoint(text: str) -> Union[str, int]:
    if text.lower() in ("best", "last"):
        return text.lower()
    with contextlib.suppress(argparse.ArgumentTypeError):
        return whole_number(0)(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not best, last or a step")
