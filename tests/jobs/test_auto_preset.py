"""`--preset auto` in real jobs, from an annotated folder to an export."""

import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from gradwire.errors import UsageError
from gradwire.training.task import Constraints
from tests.cli.jobs import result_in
from tests.estimators.models import task_of
from tests.jobs.commands import run
from tests.jobs.served import served
from tests.jobs.test_fine_tuning import copy_without_checkpoint, on_first, saved_in
from tests.jobs.test_repeating import settings_in
from tests.pipelines import annotated_sets as sets
from tests.pipelines.image_sets import save
from tests.shortcuts import shallow_resnet

pytestmark = pytest.mark.unoptimized

SMALL = ("--preset", "auto", "--set", "crop_size=32", "shrink=1.5")


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.mark.ranks(1)
@shallow_resnet
def test_classes_are_learnt_and_every_command_applies_the_chosen_point(shared_dir):
    data, job, out = (shared_dir / name for name in ("data", "job", "out"))
    on_first(lambda: sets.write_coco_splits(data))
    flags = ("--data", data, "--model-dir", job, "--batch-size", 6, "--steps", 150)
    said = run(*SMALL, "encoder=none", "validation_share=0.2", "learning_rate=0.01", *flags)
    assert "input_channels=1: the images are grey" in said
    assert said.index("Missed defects") < said.index("False alarms") < said.index("dice_defective")
    metrics = result_in(job)["metrics"]
    assert min(metrics[f"class_dice/{name}"] for name in sets.NAMES) > 0.7
    assert sorted(rows_of(job / "held_out.csv")) == ["test/6.png", "test/7.png"]
    page = (job / "report.html").read_text(encoding="utf-8")
    assert "Clean images passed" in page and "by threshold" in page

    on_first((job / "calibration.json").unlink)
    run("evaluate", "--model-dir", job, "--set", "shrink=3")
    assert not (job / "calibration.json").exists()
    run("evaluate", "--model-dir", job)

    # Another point than any default shows that the saved one is used, without the data.
    point = json.loads((job / "calibration.json").read_text())["steps"]["150"]
    assert point == {name: metrics[name] for name in ("threshold", "min_area")}
    sizes = sorted(np.bincount(sets.numbered(6).ravel())[1:])
    point = {"threshold": 0.35, "min_area": int(sum(sizes) // 2)}
    saved = json.dumps({"version": 1, "steps": {"150": point}})
    on_first(lambda: (job / "calibration.json").write_text(saved))
    on_first(lambda: shutil.move(str(data / "test"), shared_dir / "new") and shutil.rmtree(data))
    extras = ("--out", out, "--probabilities", "--overlays")
    run("predict", "--model-dir", job, "--data", shared_dir / "new", *extras)
    run("export", "--model-dir", job)
    images = np.array([sets.photograph(number) for number in (6, 7)])[..., None]
    found = on_first(lambda: served(job / "export", images=images))
    for number, probabilities, mask in zip((6, 7), found["probabilities"], found["mask"]):
        written = np.asarray(Image.open(out / f"{number}.png"))
        np.testing.assert_array_equal(written, mask[..., 0])
        levels = np.asarray(Image.open(out / f"probabilities/{number}.png"))
        assert np.abs(levels - 255 * probabilities[..., 0]).max() < 0.6
        regions, _ = ndimage.label(probabilities[..., 0] > 0.35, np.ones((3, 3)))
        is_large = np.bincount(regions.ravel())[regions] >= point["min_area"]
        np.testing.assert_array_equal(written > 0, (regions > 0) & is_large)
        row = rows_of(out / "predictions.csv")[f"{number}.png"]
        assert int(row["flagged_pixels"]) == np.count_nonzero(written)
        assert Image.open(out / f"overlays/{number}.png").mode == "RGB"

    given = ("--set", "held_out_share=1", "threshold=0.6", "min_area=99999", "--overlays")
    said = run(
        "evaluate", "--model-dir", job, "--data", shared_dir / "new", *given, "--out", out / "e"
    )
    assert "2 of 2 defective images" in said and (out / "e/overlays/6.png").exists()
    with pytest.raises(UsageError, match="--user is not for unet"):
        run("predict", "--model-dir", job, "--user", 1)


@pytest.mark.ranks(2)
@shallow_resnet
def test_a_job_resumes_exactly(shared_dir):
    check_exact_resume(shared_dir, "--compressor topk+sign --sync updates --loss-scale 128")


def check_exact_resume(shared_dir, flags):
    data, whole, halves = (shared_dir / name for name in ("data", "whole", "halves"))
    on_first(lambda: sets.write_voc(data))
    job = (*SMALL, "encoder=none", "--data", data, "--checkpoint-every", 2, *flags.split())
    run(*job, "--model-dir", whole, "--steps", 4)
    copy_without_checkpoint(4, whole, halves)
    said = run("--model-dir", halves, *flags.split())
    assert "Resuming" in said and "chose" not in said
    expected, found = saved_in(whole), saved_in(halves)
    for name in [name for name in expected if name.startswith("UNet_v1")]:
        np.testing.assert_array_equal(found[name], expected[name], name)
    assert settings_in(halves)["chosen"] == settings_in(whole)["chosen"] != {}


@pytest.mark.ranks(2)
@shallow_resnet
def test_an_ensemble_votes_on_classes_at_a_point_of_its_own(shared_dir):
    data, job = shared_dir / "data", shared_dir / "job"
    on_first(lambda: sets.write_coco_splits(data))
    flags = ("--data", data, "--model-dir", job, "--steps", 2, "--delivery", "replicate")
    run(
        *SMALL,
        "encoder=none",
        "validation_share=0.2",
        *flags,
        "--np",
        2,
        "--preprocessors",
        1,
        "--also-compute",
    )
    for folder in (job, job / "member-0", job / "member-1"):
        point = json.loads((folder / "calibration.json").read_text())["steps"]["2"]
        assert point["threshold"] == result_in(folder)["metrics"]["threshold"]
    members = [
        {"probabilities": np.array([p, 0.1]), "classes": np.array([kind, 3])}
        for p, kind in ((0.2, 1), (0.9, 2), (0.6, 2))
    ]
    voted = task_of("unet").vote(members)
    assert voted["probabilities"].tolist() == [0.6, 0.1] and voted["classes"].tolist() == [2, 3]


def chosen_for(root, draw, side=512, count=24, names=("encoder",), **params):
    for number in range(count):
        random, mask = np.random.RandomState(number), np.zeros((side, side), np.uint8)
        image = draw(random, mask)
        save(root / f"{number}.png", image.clip(0, 255).astype(np.uint8), compress_level=0)
        save(root / f"{number}_mask.png", mask)
    choices = task_of("unet", "auto", **params).choose_params(
        root, False, Constraints(names, 2, None, None)
    )
    return {name: choice.value for name, choice in choices.items()}, choices


def stain(random, mask, width=40, noise=0):
    mask[20 : 20 + width, 10:90] = 255
    smooth = ndimage.gaussian_filter(random.randn(*mask.shape), 6)
    return (
        100
        + 300 * smooth
        + ndimage.gaussian_filter(mask / 3, 2)
        + noise * random.randn(*mask.shape)
    )


def test_the_scale_follows_the_defects_and_the_images(tmp_path):
    def shrink(draw, side=512):
        return chosen_for(tmp_path, draw, side, count=4)[0]["shrink"]

    assert shrink(stain) == 4 and shrink(stain, side=256) == 2 and shrink(stain, side=100) == 1
    assert 1 < shrink(lambda random, mask: stain(random, mask, width=3)) <= 1.5
    assert shrink(lambda random, mask: stain(random, mask, noise=60)) == 1


def test_colour_grain_and_the_amount_of_data_decide_the_rest(tmp_path):
    def brushed_brass(random, mask):
        return (stain(random, mask) + 30 * random.randn(len(mask), 1))[..., None] * [1, 0.8, 0.3]

    few, _ = chosen_for(tmp_path, brushed_brass, 96, count=6)
    many, _ = chosen_for(tmp_path, lambda random, mask: stain(random, mask, noise=20), 96, count=60)
    keys = ("input_channels", "augmentation", "validation_share", "crop_size")
    assert [few[key] for key in keys] == [3, "flips", 0, 96]
    assert [many[key] for key in keys] == [1, "flips_and_turns", 0.15, 96]
    assert few["steps"] < many["steps"] == many["learning_rate_decay_steps"]


def test_offline_it_trains_from_nothing_and_says_so(tmp_path):
    from huggingface_hub import constants, file_download

    with mock.patch.object(constants, "HF_HUB_OFFLINE", True), mock.patch.object(
        file_download, "HUGGINGFACE_HUB_CACHE", str(tmp_path / ".empty")
    ):
        _, choices = chosen_for(tmp_path, stain, 96, count=4, names=())
    assert choices["encoder"].value == "none" and "from nothing" in choices["encoder"].reason
