"""A photograph is decoded once on a host, and a hit has the bits of a miss."""

import io
import os
import tempfile

import numpy as np
import pytest
from mpi4py import MPI
from PIL import Image

from gradwire.errors import UsageError
from gradwire.pipelines.classification import resampling
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.classification.preprocessing import Preprocessing
from gradwire.pipelines.io import image_cache
from gradwire.pipelines.io.image_cache import ImageCache


def noise(seed, shape=(200, 150, 3)):
    return np.random.RandomState(seed).randint(256, size=shape).astype(np.uint8)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("size", [10, 64])
def test_a_hit_a_miss_and_an_image_that_is_not_kept_have_the_same_bits(
    subsampling, size, monkeypatch
):
    content = io.BytesIO()
    Image.fromarray(noise(size)).save(content, "JPEG", subsampling=subsampling)
    record = StoredExample(content.getvalue(), 0, "noise")
    preprocessing = Preprocessing("inception", size, 3, training=True)

    def crops(recurs):
        return [preprocessing.apply(record._replace(recurs=recurs), seed) for seed in range(60)]

    unkept, first = crops(False), crops(True)
    monkeypatch.setattr(resampling, "_decoder", None)
    assert np.array_equal(unkept, first) and np.array_equal(unkept, crops(True))


def test_past_its_limit_it_keeps_what_it_has_and_decodes_the_rest_again():
    decoded = []

    def get(number):
        return cache.get(lambda: decoded.append(number) or noise(number), number)

    with tempfile.TemporaryFile() as file:
        cache = ImageCache(file.fileno(), 300_000)
        assert all(np.array_equal(get(number), noise(number)) for number in [*range(4)] * 2)
        assert decoded == [0, 1, 2, 3, 2, 3] and os.fstat(file.fileno()).st_size <= 300_000


def test_without_a_temporary_folder_it_only_decodes_and_a_bad_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert np.array_equal(image_cache._opened.__wrapped__().get(lambda: noise(0), 0), noise(0))
    monkeypatch.setenv(image_cache.LIMIT, "2 GB")
    with pytest.raises(UsageError, match="GRADWIRE_IMAGE_CACHE_GB is '2 GB'"):
        image_cache._opened.__wrapped__()


@pytest.mark.ranks(3)
def test_the_ranks_of_a_host_share_it(shared_dir):
    world, cache = MPI.COMM_WORLD, image_cache.image_cache()
    for number in range(world.rank, 30, 3):
        cache.get(lambda: noise(number), shared_dir, number)  # noqa: B023
    world.barrier()
    assert all(np.array_equal(cache.get(None, shared_dir, n), noise(n)) for n in range(30))
