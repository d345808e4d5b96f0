"""The flags that the commands on a model share, and the start of their ranks."""

import argparse
import json
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

from gradwire.errors import UsageError
from gradwire.estimators.catalog import TASKS
from gradwire.launcher import run_ranks

RUNS = Path("runs")


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) < 2**31:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to 2^31 - 1")

    return parse


def add_model(parser: Any, model_dir_default: str = "the job in runs/ trained last") -> None:
    parser.add_argument(
        "--model",
        choices=list(TASKS),
        metavar="NAME",
        help="unet (the default), allcnn, mnist, or a tf-slim network such as resnet_v1_50; a "
        "wrong name lists them all",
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


def add_ranks(parser: Any) -> None:
    parser.add_argument("--np", "-np", type=int, metavar="N", help="ranks in all (default: 2)")


def request_from(args: argparse.Namespace) -> Dict[str, Any]:
    """The flags as JSON values, with those checks made that need no stack."""
    request = dict(vars(args))
    request["set"] = _assignments(sum(args.set or [], []))
    data = request.pop("data", None)
    if data is not None:
        path = Path(data).expanduser()
        if not data or not path.exists():
            raise UsageError(f"--data {data}: no such file or folder.")
        request["data_path"] = str(path.resolve())
    for flag in ("model_dir", "out"):
        if request.get(flag) is not None:
            folder = Path(str(request[flag])).expanduser()
            if folder.exists() and not folder.is_dir():
                raise UsageError(f"--{flag.replace('_', '-')} {folder} is a file, not a folder.")
            request[flag] = str(folder)
    return request


def run_on_trained(command: str, args: argparse.Namespace, ranks: Optional[int]) -> int:
    request = request_from(args)
    if request["model_dir"] is None:
        trained = sorted(RUNS.glob("*/checkpoint"), key=lambda path: path.stat().st_mtime)
        if not trained:
            raise UsageError(f"{RUNS}/ holds no trained job. Name one with --model-dir.")
        request["model_dir"] = str(trained[-1].parent)
    if not Path(str(request["model_dir"])).is_dir():
        raise UsageError(f"--model-dir {request['model_dir']}: no such folder.")
    return run_job(command, request, ranks)


def run_job(command: str, request: Dict[str, Any], ranks: Optional[int]) -> int:
    return run_ranks(["-m", "gradwire.cli.worker", command, json.dumps(request)], ranks)


def _assignments(texts: List[str]) -> Dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for key, equals, _ in pairs:
        if not key or not equals:
            raise UsageError(f"--set takes KEY=VALUE, as in learning_rate=0.001; got {key!r}.")
    return {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
