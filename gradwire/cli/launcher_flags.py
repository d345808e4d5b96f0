"""The flags that say where ranks run and how they are watched over."""

import argparse
import math
from typing import Any, Callable, Mapping, Optional, Union

from gradwire.launcher import JobOptions, read_hosts
from gradwire.launcher.options import FREEZE_SECONDS, STOP_SECONDS


def whole_number(least: int, most: Optional[int] = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= (most or 2**31 - 1):
                return int(text)
        except ValueError:
            pass
        limits = f"from {least} to {most or '2^31 - 1'}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")

    return parse


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def add_ranks(parser: Any) -> None:
    parser.add_argument(
        "--np",
        "-np",
        type=int,
        metavar="N",
        help="ranks in all (default: 2, or the slots of --hosts)",
    )
    parser.add_argument(
        "--hosts",
        metavar="HOSTS",
        help="where the ranks run: a:2,b:2 or a host file (default: this host)",
    )
    parser.add_argument(
        "--interface",
        metavar="NAME",
        help="the network between the hosts, such as eth0 or 10.0.0.0/24 (default: any)",
    )
    parser.add_argument(
        "--freeze-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="how long a rank may be frozen before it has failed; 0 is for ever "
        f"(default: {FREEZE_SECONDS:g})",
    )
    parser.add_argument(
        "--stop-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"how long ranks get to save a checkpoint after SIGTERM (default: {STOP_SECONDS:g})",
    )


def add_restarts(parser: Any) -> None:
    parser.add_argument(
        "--max-restarts",
        type=whole_number(0),
        metavar="N",
        help="how often to start the job again after a rank has died or frozen (default: 0)",
    )


def job_options(flags: Union[argparse.Namespace, Mapping[str, Any]]) -> JobOptions:
    """The options that parsed flags, or a request made from them, ask for."""
    values = vars(flags) if isinstance(flags, argparse.Namespace) else flags
    given = {name: values[name] for name in JobOptions._fields if values.get(name) is not None}
    if "hosts" in given:
        given["hosts"] = read_hosts(given["hosts"])
    return JobOptions(**given)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")
