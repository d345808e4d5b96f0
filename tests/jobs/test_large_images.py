"""`predict` with fewer images than ranks, which then share an image's tiles."""

import pytest

from gradwire.errors import DataError
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import on_first
from tests.pipelines.image_sets import save, texture, write_pairs

pytestmark = pytest.mark.unoptimized


@pytest.mark.ranks(2)
def test_a_lone_image_gets_the_files_that_it_gets_among_others(shared_dir):
    data, job, images = (shared_dir / name for name in ("data", "job", "images"))
    on_first(lambda: write_pairs(data, "images/{}.png", "masks/{}.png"))
    on_first(lambda: [save(images / f"{at}.png", texture(at, (40, 345))) for at in range(2)])
    settings = ("--set", "crop_size=16", "tile_size=288")
    run("--data", data, "--model-dir", job, "--steps", 2, "--batch-size", 1, *settings)
    predict = ("predict", "--model-dir", job, "--probabilities", "--data")
    run(*predict, images, "--out", shared_dir / "both")
    assert "Wrote 1 " in run(*predict, images / "1.png", "--out", shared_dir / "lone")
    for name in ("1.png", "probabilities/1.png"):
        assert (shared_dir / "lone" / name).read_bytes() == (
            shared_dir / "both" / name
        ).read_bytes()
    lone, both = ((shared_dir / out / "predictions.csv").read_text() for out in ("lone", "both"))
    assert lone.split() == both.split()[::2]

    cut = shared_dir / "cut.png"
    on_first(lambda: cut.write_bytes((images / "0.png").read_bytes()[:200]))
    with pytest.raises(DataError, match="None of the 1 input"):
        run(*predict, cut, "--out", shared_dir / "none", "--on-bad-record", "skip")
