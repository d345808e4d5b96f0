"""Writes a grid of images that a trained flow generates."""

import argparse

from gradwire.cli import job_flags, launcher_flags
from gradwire.errors import UsageError
from gradwire.files import user_path

_MOST_IMAGES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_flags.add_model(parser)
    parser.add_argument(
        "--out",
        dest="picture",
        metavar="PATH",
        help="a .png file, or a folder for samples.png (default: the job's folder)",
    )
    parser.add_argument(
        "--count", type=launcher_flags.whole_number(1), default=64, help="how many (default: 64)"
    )
    parser.add_argument(
        "--seed",
        dest="sample_seed",
        type=launcher_flags.whole_number(0),
        default=0,
        metavar="SEED",
        help="the same seed gives the same images at any rank count (default: 0)",
    )
    launcher_flags.add_ranks(parser)


def run(args: argparse.Namespace) -> int:
    if args.count > _MOST_IMAGES:
        raise UsageError(f"--count {args.count}: one grid holds up to {_MOST_IMAGES:,} images.")
    if args.picture is not None:
        path = user_path(args.picture)
        if path.suffix.lower() != ".png" and path.is_file():
            raise UsageError(f"--out {path} is neither a .png file nor a folder.")
        args.picture = str(path if path.suffix.lower() == ".png" else path / "samples.png")
    return job_flags.run_on_trained("sample", args, args.np)
