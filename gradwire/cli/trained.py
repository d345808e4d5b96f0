"""The commands that use a trained model."""

import argparse
import dataclasses
from pathlib import Path

from gradwire.cli import flags
from gradwire.cli.start import RUNS, start
from gradwire.errors import UsageError
from gradwire.files import user_path
from gradwire.jobs import values
from gradwire.jobs.request import SampleRequest, UseRequest
from gradwire.runtime.placement import find_placement

_MOST_IMAGES = 10_000


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_trained(parser)
    flags.add_data(parser, "default: the data that the model was trained on")
    parser.add_argument(
        "--out", metavar="DIR", help="for result.json and report.html (default: the job's folder)"
    )
    _add_pictures(parser)
    flags.add_ranks(parser)


def evaluate(args: argparse.Namespace) -> int:
    """Scores a trained model on held-out data, and writes its report anew."""
    return _start("evaluate", flags.request_from(args, UseRequest), args)


def add_predict(parser: argparse.ArgumentParser) -> None:
    _add_trained(parser)
    flags.add_data(
        parser, "an image, or a folder of them; for ncf and your own model, by default its own data"
    )
    parser.add_argument("--out", metavar="DIR", help="default: predictions/ in the job's folder")
    _add_pictures(parser)
    parser.add_argument(
        "--user",
        nargs="+",
        metavar="ID",
        help="for ncf: recommend to these users alone, and print the result",
    )
    flags.add_ranks(parser)


def predict(args: argparse.Namespace) -> int:
    """Writes a trained model's prediction for each input, such as a mask for each image."""
    return _start("predict", flags.request_from(args, UseRequest), args)


def add_sample(parser: argparse.ArgumentParser) -> None:
    _add_trained(parser)
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="a .png file, or a folder for samples.png (default: the job's folder)",
    )
    parser.add_argument(
        "--count", type=values.whole_number(1), default=64, help="how many (default: 64)"
    )
    parser.add_argument(
        "--seed",
        dest="sample_seed",
        type=values.whole_number(0),
        metavar="SEED",
        help="the same seed gives the same images at any rank count (default: 0)",
    )
    flags.add_ranks(parser)


def sample(args: argparse.Namespace) -> int:
    """Writes a grid of images that a trained flow generates."""
    if args.count > _MOST_IMAGES:
        raise UsageError(f"--count {args.count}: one grid holds up to {_MOST_IMAGES:,} images.")
    picture = None
    if args.out is not None:
        path = user_path(args.out)
        if path.suffix.lower() != ".png" and path.is_file():
            raise UsageError(f"--out {path} is neither a .png file nor a folder.")
        picture = str(path if path.suffix.lower() == ".png" else path / "samples.png")
    return _start("sample", flags.request_from(args, SampleRequest, out=picture), args)


def add_export(parser: argparse.ArgumentParser) -> None:
    _add_trained(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="default: export/, or serving/, in the job's folder"
    )
    parser.add_argument(
        "--serving",
        action="store_true",
        help="add a numbered version to the folder, as TensorFlow Serving expects",
    )
    parser.add_argument("--np", "-np", type=int, help=argparse.SUPPRESS)


def export(args: argparse.Namespace) -> int:
    """Writes a trained model as a SavedModel that needs only TensorFlow."""
    args.np = None if find_placement() else 1
    return _start("export", flags.request_from(args, UseRequest), args)


def _add_trained(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--checkpoint",
        type=values.checkpoint,
        metavar="WHICH",
        help="best, last or a step that the folder has kept (default: last)",
    )


def _add_pictures(parser: argparse.ArgumentParser) -> None:
    for name, what in (
        ("probabilities", "a map of probabilities"),
        ("overlays", "the marked image"),
    ):
        parser.add_argument(
            f"--{name}", action="store_true", help=f"for unet: also write {what} for each image"
        )


def _start(command: str, request: UseRequest, args: argparse.Namespace) -> int:
    model_dir = request.model_dir or _trained_last()
    if not Path(model_dir).is_dir():
        raise UsageError(f"--model-dir {model_dir}: no such folder.")
    return start(command, dataclasses.replace(request, model_dir=model_dir), args)


def _trained_last() -> str:
    marks = [*RUNS.glob("*/checkpoint"), *RUNS.glob("*/member-0/checkpoint")]
    if not marks:
        raise UsageError(f"{RUNS}/ holds no trained job. Name one with --model-dir.")
    return str(Path(*max(marks, key=lambda path: path.stat().st_mtime).parts[:2]))
