import shutil
from pathlib import Path

import numpy as np
import pytest

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.holdout import Photograph, choose_held_out
from gradwire.pipelines.segmentation.predictions import plan_predictions
from gradwire.pipelines.segmentation.reading import FolderOptions
from tests.pipelines.image_sets import save, spot, texture, write_pairs


def names(samples):
    return [sample.name for sample in samples]


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("MT_Crack/Imgs/{}.jpg", "MT_Crack/Imgs/{}.png"),
        ("{}.tif", "{}.png"),
        ("{}.png", "{}.bmp"),
        ("{}.png", "{}_mask.png"),
        ("part {}.PNG", "part {}-GT.png"),
        ("img{}.png", "mask{}.png"),
        ("label_{}.png", "label_{}_mask.png"),
        ("images/{}.jpg", "masks/{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("Images/été/{}.png", "Ground Truth/été/{}_mask.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("{}.png", "labels/{}.png"),
    ],
)
def test_images_are_paired_with_their_masks(tmp_path, image_name, mask_name):
    write_pairs(tmp_path, image_name, mask_name)
    (tmp_path / "README.txt").write_text("ten parts")
    data = open_folder(tmp_path, FolderOptions())
    samples = {sample.name: sample for sample in [*data.training, *data.held_out]}
    assert (len(data.training), len(data.held_out), len(samples)) == (8, 2, 10)
    assert sorted(sample.defective for sample in data.held_out) == [False, True]
    for number in range(10):
        image, mask = samples[image_name.format(number)].load()
        assert np.abs(image[..., 0] - texture(number).astype(int)).mean() < 10
        np.testing.assert_array_equal(mask, spot(number) * (number % 3 != 0))


@pytest.mark.parametrize("pattern", ["{split}/{role}", "{role}/{split}", "{split}_{role}"])
def test_split_folders_are_kept(tmp_path, pattern):
    for split, numbers in {"training": (0, 1, 2), "valid": (1,), "Test": (1, 2)}.items():
        folders = [pattern.format(split=split, role=role) for role in ("images", "masks")]
        write_pairs(tmp_path, *(folder + "/{}.png" for folder in folders), numbers)
    data = open_folder(tmp_path, FolderOptions())
    assert (len(data.training), len(data.held_out)) == (3, 1)
    assert "2 test image(s) are not used" in data.description
    assert len(open_folder(tmp_path, FolderOptions(held_out_split="test")).held_out) == 2
    everything = open_folder(tmp_path, FolderOptions(held_out_share=1))
    assert (len(everything.training), len(everything.held_out)) == (0, 6)


def test_split_and_fingerprint_follow_the_content_and_not_the_place(tmp_path):
    write_pairs(tmp_path / "a", "{}.png", "{}_mask.png")
    shutil.copytree(tmp_path / "a", tmp_path / "test" / "masks")
    first, moved = (open_folder(tmp_path / name, FolderOptions()) for name in ("a", "test/masks"))
    assert (names(first.held_out), first.fingerprint) == (names(moved.held_out), moved.fingerprint)
    save(tmp_path / "a/1_mask.png", spot(7))
    assert open_folder(tmp_path / "a", FolderOptions()).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    "name_of",
    [
        lambda tile, shot: f"exp{shot}_num_{tile}",
        lambda tile, shot: f"exp{shot}_{'abcdefghij'[tile]}",
        lambda tile, shot: f"exp{(shot + 2) % 4}_num_{100 * tile + 20 * shot}",
    ],
)
def test_exposures_of_one_tile_stay_together(name_of):
    shots = [(tile, shot) for tile in range(10) for shot in range(4)]
    candidates = [Photograph(Path(f"{name_of(*one)}.jpg"), True, str(one)) for one in shots]
    held_out = [shots[index] for index in choose_held_out(candidates, 0.2)]
    assert (len({tile for tile, _ in held_out}), len(held_out)) == (2, 8)


def test_copies_stay_together_and_new_images_move_few_others():
    def held_out(count):
        candidates = [Photograph(Path(f"{n}.png"), True, str(n // 2)) for n in range(count)]
        return choose_held_out(candidates, 0.2)

    assert len(held_out(200)) == 40
    assert all(index ^ 1 in held_out(200) for index in held_out(200))
    assert len(held_out(200) - held_out(202)) <= 2


DAMAGE = {
    r"1\.png: has no mask.*missing_mask=clean": lambda root: (root / "masks/1.png").unlink(),
    r"1\.png: is named like a mask": lambda root: (root / "images/1.png").unlink(),
    r"1\.png: is not an image": lambda root: (root / "images/1.png").write_text("junk"),
    r"is 32 x 9 pixels, but .* is 32 x 24": lambda root: save(root / "masks/1.png", spot(1)[:9]),
    r"cannot tell which": lambda root: save(root / "images/1.jpg", texture(1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_record_is_named_or_skipped(tmp_path, message):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    DAMAGE[message](tmp_path)
    with pytest.raises(DataError, match=message):
        open_folder(tmp_path, FolderOptions())
    data = open_folder(tmp_path, FolderOptions(skip_bad_records=True))
    assert (len(data.training) + len(data.held_out), len(data.skipped)) == (9, 1)


def test_images_without_a_mask_can_be_declared_clean(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    complete = open_folder(tmp_path, FolderOptions())
    (tmp_path / "masks/3.png").unlink()
    data = open_folder(tmp_path, FolderOptions(missing_mask_is_clean=True))
    assert data.fingerprint == complete.fingerprint


@pytest.mark.parametrize(
    ("numbers", "given", "cause"),
    [
        ((1, 2), "nowhere", "no such file"),
        ((), ".", "has no image files"),
        ((1, 2), "images/1.png", "is a file"),
        ((1, 2), "images", "no image with a mask"),
        ((0, 3), ".", "nothing to learn"),
        ((0, 1, 3), ".", "none can be held out"),
    ],
)
def test_data_that_cannot_train_is_refused(tmp_path, numbers, given, cause):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png", numbers)
    with pytest.raises(DataError, match=cause):
        open_folder(tmp_path / given, FolderOptions())


def test_the_description_says_what_is_lost_or_suspect(tmp_path):
    images = [texture(0, (24, 32, 3)), texture(1).astype(np.uint16), np.dstack([texture(2)] * 3)]
    for number, image in enumerate(images):
        save(tmp_path / f"{number}.png", image)
        save(tmp_path / f"{number}_mask.png", 255 - spot(number))
    description = open_folder(tmp_path, FolderOptions()).description
    for remark in (
        "1 colour image(s) are read as grey",
        "scaled from 40",
        "inverted",
    ):
        assert remark in description
    assert "colour" not in open_folder(tmp_path, FolderOptions(channels=3)).description


@pytest.mark.parametrize("clean", [False, True])
def test_vocs_other_folders_are_not_examples(tmp_path, clean):
    root = tmp_path / "voc"
    write_pairs(root, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    plain = open_folder(root, FolderOptions())
    write_pairs(root, "SegmentationClassVisualization/{}.jpg", "SegmentationObject/{}.png")
    data = open_folder(root, FolderOptions(missing_mask_is_clean=clean))
    assert data.fingerprint == plain.fingerprint
    assert "not used: SegmentationClassVisualization/, SegmentationObject/" in data.description
    assert {one.parent.name for one, _ in plan_predictions(root, tmp_path)} == {"JPEGImages"}


DOUBTFUL = {
    "overlays": {"overlays/1.jpg": texture(21), "overlays/good/30.jpg": texture(22)},
    "renamed overlays": {"preview/vis_1.png": texture(21)},
    "an overlay beside its image": {"images/1_overlay.png": texture(21)},
    "renumbered overlays": {"visualization/frame90.png": texture(21)},
    "an overlay without a separator": {"images/1overlay.png": texture(21)},
    "a thumbnail": {"images/@eaDir/1.png/SYNOFILE_THUMB_M.jpg": texture(21)},
    "an unlabelled folder": {"unlabeled/90.png": texture(21)},
    "images that await annotation": {"images/not_annotated/90.png": texture(21)},
    "an instance mask": {"instances/a.png": spot(1) // 85},
    "an unlabelled split": {"test/a.png": texture(21)},
    "a misnamed mask": {"images/a.png": texture(21), "masks/a_crack.png": spot(1)},
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_what_may_be_no_clean_photograph_is_never_taken_for_one(tmp_path, kind):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    plain = open_folder(tmp_path, FolderOptions())
    for name, pixels in DOUBTFUL[kind].items():
        save(tmp_path / name, pixels)
    for clean in (False, True):
        options = FolderOptions(missing_mask_is_clean=clean)
        with pytest.raises(DataError, match="may not be a clean photograph"):
            open_folder(tmp_path, options)
        data = open_folder(tmp_path, options._replace(skip_bad_records=True))
        assert data.fingerprint == plain.fingerprint
        assert not any("missing_mask" in message for message in data.skipped)


@pytest.mark.parametrize("name", ["good/1.png", "line2/77.png", "images/1_2.png", "ok_1.png"])
def test_other_photographs_can_be_declared_clean(tmp_path, name):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    save(tmp_path / name, texture(21))
    data = open_folder(tmp_path, FolderOptions(missing_mask_is_clean=True))
    assert name in names(one for one in [*data.training, *data.held_out] if not one.defective)
