import numpy as np
import pytest
from PIL import Image

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.segmentation.predictions import plan_predictions, write_png
from tests.pipelines.image_sets import save, spot, texture, write_pairs


def planned(path, out):
    return {
        image.name: target.relative_to(out).as_posix()
        for image, target in plan_predictions(path, out)
    }


def test_subfolders_are_kept_and_masks_passed_over(tmp_path):
    write_pairs(tmp_path / "in", "a/{}.jpg", "a/{}.png", [0, 1])
    write_pairs(tmp_path / "in", "b/{}.png", "b/{}_mask.png", [2])
    write_pairs(tmp_path / "in", "images/{}.png", "masks/{}.png", [4])
    save(tmp_path / "in/label_5.jpg", texture(5))
    assert planned(tmp_path / "in", tmp_path / "out") == {
        "0.jpg": "a/0.png",
        "1.jpg": "a/1.png",
        "2.png": "b/2.png",
        "4.png": "images/4.png",
        "label_5.jpg": "label_5.png",
    }
    assert planned(tmp_path / "in/a/1.jpg", tmp_path / "out") == {"1.jpg": "1.png"}


def test_photographs_with_one_stem_each_get_a_name(tmp_path):
    files = ["a.jpg", "a.png", "A.bmp", "a.jpg.tif", "b.jpg", "b.png"]
    for name in files:
        save(tmp_path / "in" / name, texture(0))
    plan = planned(tmp_path / "in", tmp_path / "out")
    assert sorted(plan) == sorted(files)
    assert len({name.lower() for name in plan.values()}) == len(files)
    assert plan["b.jpg"] == "b.jpg.png"


@pytest.mark.parametrize("out", [".", "out"])
def test_predictions_among_the_inputs_do_not_change_the_plan(tmp_path, out):
    save(tmp_path / "a.jpg", texture(0))
    plan = plan_predictions(tmp_path, tmp_path / out)
    write_png(plan[0][1], spot(1))
    np.testing.assert_array_equal(Image.open(tmp_path / out / "a.png"), spot(1))
    assert plan_predictions(tmp_path, tmp_path / out) == plan


@pytest.mark.parametrize("out", ["images", "masks"])
def test_neither_an_image_nor_a_true_mask_is_replaced(tmp_path, out):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png", [1])
    with pytest.raises(UsageError, match="not an earlier prediction"):
        plan_predictions(tmp_path / "images", tmp_path / out)


def test_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(DataError, match="has no image files"):
        plan_predictions(tmp_path, tmp_path / "out")
