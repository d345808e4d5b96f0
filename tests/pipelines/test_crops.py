import functools
import tracemalloc

import numpy as np
import pytest

from gradwire.pipelines.segmentation import generated
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.samples import Sample, cached_pair
from tests.pipelines.image_sets import spot, texture


def sample(shape, defective=True):
    """The image is at its brightest exactly where the defect is."""
    mask = spot(7, shape) * defective
    image = np.maximum(texture(0, shape), mask)[..., None]
    return Sample("part", defective, lambda: (image, mask))


@pytest.mark.parametrize("shape", [(1, 1), (9, 100), (32, 32), (200, 150)])
def test_crops_of_any_image_show_the_defect_in_line_with_the_mask(shape):
    source = CropSource([sample(shape)], 1, CropOptions(32, 3, 1.0, "flips_and_turns"))
    assert len(source) == 3
    for seed in range(30):
        crop = source.load(seed % 3, seed)
        assert {key: (one.dtype, one.shape) for key, one in crop.items()} == source.signature
        assert crop["label"] == 1
        np.testing.assert_array_equal(crop["image"] == 255, crop["mask"] == 255)
        np.testing.assert_array_equal(crop["image"], source.load(seed % 3, seed)["image"])


def test_crops_of_a_large_defect_lie_on_its_outline():
    mask = np.zeros((400, 400), np.uint8)
    mask[200:] = 255
    large = Sample("part", True, lambda: (mask[..., None], mask))
    source = CropSource([large], 1, CropOptions(32, 1, 1.0, "none"))
    assert np.mean([source.load(0, seed)["mask"].all() for seed in range(100)]) < 0.1


def test_more_tries_show_a_defect_whole():
    mask = np.zeros((200, 200), np.uint8)
    mask[90:106, 90:106] = 255
    square = Sample("part", True, lambda: (mask[..., None], mask))

    def whole_share(tries):
        source = CropSource([square], 1, CropOptions(32, 1, 1.0, "none", defect_tries=tries))
        return np.mean([source.load(0, seed)["mask"].sum() == mask.sum() for seed in range(100)])

    assert whole_share(1) < 0.4 and whole_share(16) > 0.9


def cached_source(loaded, key, shape=(600, 800)):
    def decode(number):
        loaded.append(number)
        return texture(number, (*shape, 3)), spot(50 * number, shape)

    loads = [functools.partial(cached_pair, functools.partial(decode, n), key, n) for n in range(4)]
    samples = [Sample("part", True, load) for load in loads]
    return CropSource(samples, 3, CropOptions(32, 1, 0.75, "flips"))


def test_after_a_first_pass_a_crop_neither_decodes_nor_scans_its_image(tmp_path):
    loaded, plane = [], 600 * 800
    tracemalloc.start()
    try:
        source = cached_source(loaded, tmp_path)
        for seed in range(24):
            source.load(seed % 4, seed)
        assert tracemalloc.get_traced_memory()[0] < plane
        tracemalloc.clear_traces()
        crops = [source.load(seed % 4, seed) for seed in range(24, 40)]
        assert tracemalloc.get_traced_memory()[1] < plane / 2
    finally:
        tracemalloc.stop()
    assert sorted(loaded) == [0, 1, 2, 3]
    afresh = [cached_source([], (tmp_path, seed)).load(seed % 4, seed) for seed in range(24, 28)]
    np.testing.assert_equal(crops[:4], afresh)


def test_many_clean_images_do_not_crowd_out_the_defects():
    samples = [sample((99, 99), False)] * 50 + [sample((99, 99))]
    source = CropSource(samples, 1, CropOptions(16, 1, 0.75, "none"))
    labels = [source.load(0, seed)["label"] for seed in range(600)]
    assert np.mean(labels) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("augmentation", "flips", "turns"),
    [
        ("none", [1], [0]),
        ("flips", [1, -1], [0, 2]),
        ("reference", [1, -1], [0, 1, 2]),
        ("flips_and_turns", [1, -1], [0, 1, 2, 3]),
    ],
)
def test_augmentations(augmentation, flips, turns):
    whole = sample((16, 16))
    source = CropSource([whole], 1, CropOptions(16, 1, 1.0, augmentation))
    image = whole.load()[0]
    expected = {np.rot90(image[:, ::flip], turn).tobytes() for flip in flips for turn in turns}
    assert {source.load(0, seed)["image"].tobytes() for seed in range(80)} == expected


def test_generated_data_says_so_and_repeats():
    grey, colour = generated.generated_set(1), generated.generated_set(3)
    assert grey.description.startswith("generated defects")
    assert grey.fingerprint == colour.fingerprint
    for one, other in zip(grey.held_out, colour.held_out):
        np.testing.assert_array_equal(one.load()[0], other.load()[0][..., 1:2])
    assert all(one.load()[1].any() == one.defective for one in [*grey.training, *grey.held_out])


def test_generated_training_and_held_out_images_share_no_texture(monkeypatch):
    photograph = np.zeros((512, 512), np.uint8)
    photograph[generated.FIRST_HELD_OUT_ROW :] = 200
    monkeypatch.setattr(generated, "skimage_photograph", lambda *_: photograph[..., None])
    data = generated.generated_set(1)
    assert max(one.load()[0].max() for one in data.training if not one.defective) < 50
    assert min(one.load()[0].min() for one in data.held_out if not one.defective) > 100


def test_no_pair_of_grey_level_thresholds_solves_the_generated_task():
    pairs = [one.load() for one in generated.generated_set(1).held_out if one.defective]
    images = np.stack([image.ravel() for image, _ in pairs])
    masks = np.stack([mask.ravel() > 0 for _, mask in pairs])
    scores = []
    for dark in range(0, 100, 10):
        for bright in range(155, 256, 10):
            flagged = (images < dark) | (images > bright)
            scores.append(np.mean(2 * (flagged & masks).sum(1) / (flagged.sum(1) + masks.sum(1))))
    assert max(scores) < 0.5
