"""The time and memory that training crops take from thirty generated photographs of 4000 x 3000."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gradwire.benchmarks.timing import print_target
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.reading import FolderOptions

PHOTOGRAPHS, SIZE = 30, (4000, 3000)
MOST_MILLISECONDS, MOST_GIGABYTES = 3, 0.8
_CROPS = CropOptions(size=64, per_image=16, defect_share=0.75, augmentation="flips")


def write_photographs(folder: Path) -> None:
    random = np.random.RandomState(0)
    for number in range(PHOTOGRAPHS):
        coarse = Image.fromarray(random.randint(0, 256, (300, 400), np.uint8))
        coarse.resize(SIZE, Image.BILINEAR).save(folder / f"{number}.jpg")
        mask, (left, top) = Image.new("L", SIZE), random.randint(0, 2500, 2)
        ImageDraw.Draw(mask).ellipse([left, top, left + 400, top + 300], 255)
        mask.save(folder / f"{number}.png", compress_level=1)


def _epoch_milliseconds(source: CropSource, epoch: int) -> float:
    """The mean time of a crop."""
    order = np.random.RandomState(epoch).permutation(len(source)).tolist()
    started = time.perf_counter()
    for index in order:
        source.load(index, epoch * len(source) + index)
    return (time.perf_counter() - started) * 1000 / len(source)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_photographs(Path(folder))
        started = time.perf_counter()
        images = open_folder(Path(folder), FolderOptions())
        print(f"\n{images.description}\nopened in {time.perf_counter() - started:.1f} s\n")
        source = CropSource(images.training, 1, _CROPS)
        first, *later = (_epoch_milliseconds(source, epoch) for epoch in range(6))
    mean = float(np.mean(later))
    print_target(
        f"a crop takes at most {MOST_MILLISECONDS} ms after the first epoch",
        f"{mean:.2f} ms ({first:.1f} ms in the first)",
        mean <= MOST_MILLISECONDS,
    )
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    figure = f"{gigabytes:.2f} GB"
    print_target(f"needs at most {MOST_GIGABYTES} GB", figure, gigabytes <= MOST_GIGABYTES)


if __name__ == "__main__":
    main()
