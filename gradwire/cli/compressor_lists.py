"""The flag `--compressors`: names, each with a ratio of its own if need be."""

import argparse
from typing import Container, List, NamedTuple, Optional

from gradwire.cli.train import compressor_names
from gradwire.errors import UsageError

MOST = 32


class Entry(NamedTuple):
    compressor: str
    ratio: Optional[float]

    @property
    def name(self) -> str:
        return self.compressor + (f"@{self.ratio:g}" if self.ratio else "")

    def refuse_unused_ratio(self, parameters: Container[str]) -> None:
        """`parameters` are those of its compressor."""
        if self.ratio and "compress_ratio" not in parameters:
            raise UsageError(f"--compressors {self.name}: {self.compressor} takes no ratio.")


def parse(text: str) -> List[Entry]:
    entries = [_entry(word.strip()) for word in text.lower().split(",") if word.strip()]
    entries = list({entry.name: entry for entry in entries}.values())
    if not 0 < len(entries) <= MOST:
        raise argparse.ArgumentTypeError(f"name 1 to {MOST}, as in none,topk,topk@0.001")
    return entries


def _entry(word: str) -> Entry:
    name, at, ratio = word.partition("@")
    known = [*compressor_names(), "auto"]
    if name not in known:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(known)}")
    try:
        if not at or 0 < float(ratio) <= 1:
            return Entry(name, float(ratio) if at else None)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"in {word!r}, the ratio must be above 0 and at most 1")
