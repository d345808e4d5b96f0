"""The flags that the commands on a model share, and the start of their ranks."""

import argparse
import glob
import json
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Union

from gradwire.cli.launcher_flags import add_ranks, job_options, whole_number
from gradwire.errors import UsageError
from gradwire.estimators.catalog import TASKS
from gradwire.files import paths_matching, user_path
from gradwire.launcher import run_ranks
from gradwire.pipelines.io.downloads import locate
from gradwire.pipelines.layout import ARRANGEMENTS, DELIVERIES, Split, choose_split
from gradwire.runtime.placement import find_placement

RUNS = Path("runs")
AUTO = "auto"


def add_model(parser: Any, model_dir_default: str = "the job in runs/ trained last") -> None:
    parser.add_argument(
        "--model",
        choices=list(TASKS),
        metavar="NAME",
        help="unet (the default), ncf, flow, allcnn, mnist, or a tf-slim network "
        "such as resnet_v1_50; a wrong name lists them all",
    )
    parser.add_argument(
        "--model-dir", metavar="DIR", help=f"the job's folder (default: {model_dir_default})"
    )
    parser.add_argument(
        "--set",
        action="append",
        nargs="+",
        metavar="KEY=VALUE",
        help="any parameter of the model or the compression; a wrong key lists them all",
    )


def add_data(parser: Any, description: str, required: bool = False) -> None:
    parser.add_argument("--data", metavar="PATH", required=required, help=description)
    parser.add_argument(
        "--on-bad-record",
        choices=["fail", "skip"],
        help="what to do about a file that cannot be read (default: fail)",
    )


def add_split(parser: argparse.ArgumentParser, auto: bool) -> Any:
    def count(text: str) -> Union[int, str]:
        return AUTO if auto and text.lower() == AUTO else whole_number(0)(text)

    ranks = parser.add_argument_group("the ranks and their input")
    add_ranks(ranks)
    ranks.add_argument(
        "--pipeline",
        choices=ARRANGEMENTS,
        metavar="NAME",
        help="how examples reach the compute ranks: local, all_shared, single_bcast, multi_bcast "
        "or scatter (default: local, or with preprocessors what suits the delivery)",
    )
    ranks.add_argument(
        "--preprocessors",
        type=count,
        metavar="N",
        help="how many of the ranks read and preprocess for the others"
        + "; auto measures what is fastest" * auto,
    )
    ranks.add_argument(
        "--also-compute", action="store_true", default=None, help="the preprocessors compute too"
    )
    add_delivery(ranks)
    return ranks


def add_delivery(parser: Any) -> None:
    parser.add_argument(
        "--delivery",
        choices=DELIVERIES,
        help="shard: the compute ranks train one model (the default). replicate: each gets every "
        "example, and trains a member of an ensemble",
    )


def split_from(request: Mapping[str, Any], ranks: int) -> Split:
    flags = ("pipeline", "preprocessors", "also_compute", "delivery")
    return choose_split(ranks, *(request[flag] for flag in flags))


def names_something(path: Path) -> bool:
    """Whether it exists, or is a pattern that matches a file."""
    return path.exists() or bool(paths_matching(path))


def request_from(args: argparse.Namespace) -> Dict[str, Any]:
    """The flags as JSON values, with those checks made that need no stack."""
    request = dict(vars(args))
    request["set"] = _assignments(sum(args.set or [], []))
    data = request.pop("data", None)
    if data is not None:
        path = locate(data)
        if not data or not names_something(path):
            cause = (
                "the pattern matches no file" if glob.has_magic(data) else "no such file or folder"
            )
            raise UsageError(f"--data {data}: {cause}.")
        request["data_path"] = str(path.resolve())
    for flag in ("model_dir", "out"):
        if request.get(flag) is not None:
            folder = user_path(request[flag])
            if folder.exists() and not folder.is_dir():
                raise UsageError(f"--{flag.replace('_', '-')} {folder} is a file, not a folder.")
            request[flag] = str(folder)
    return request


def run_on_trained(command: str, args: argparse.Namespace, ranks: Optional[int]) -> int:
    request = request_from(args)
    if request["model_dir"] is None:
        marks = [*RUNS.glob("*/checkpoint"), *RUNS.glob("*/member-0/checkpoint")]
        trained = sorted(marks, key=lambda path: path.stat().st_mtime)
        if not trained:
            raise UsageError(f"{RUNS}/ holds no trained job. Name one with --model-dir.")
        request["model_dir"] = str(Path(*trained[-1].parts[:2]))
    if not Path(str(request["model_dir"])).is_dir():
        raise UsageError(f"--model-dir {request['model_dir']}: no such folder.")
    return run_job(command, request, ranks)


def run_job(command: str, request: Dict[str, Any], ranks: Optional[int]) -> int:
    options = job_options(request)
    if "pipeline" in request and request["preprocessors"] != AUTO and find_placement() is None:
        split_from(request, max(1, options.count_ranks(ranks)))  # Refuses without a wait.
    return run_ranks(["-m", "gradwire.jobs.__main__", command, json.dumps(request)], ranks, options)


def _assignments(texts: List[str]) -> Dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for key, equals, _ in pairs:
        if not key or not equals:
            raise UsageError(f"--set takes KEY=VALUE, as in learning_rate=0.001; got {key!r}.")
    return {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
