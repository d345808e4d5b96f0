"""The folders of annotation tools, against a scene that scikit-image draws."""

import base64
import functools
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.classes import palette
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.predictions import plan_predictions
from gradwire.pipelines.segmentation.reading import FolderOptions
from tests.pipelines import annotated_sets as sets
from tests.pipelines.annotated_sets import NAMES, NUMBERS, SIZE, numbered, write_json, write_lines
from tests.pipelines.image_sets import paletted, save

ROBOFLOW = ("train: ../train/images", "val: ../val/images", "test: ../test/images")
FORMS = {
    "labelme": sets.write_labelme,
    "labelme-embedded": functools.partial(sets.write_labelme, embedded=True),
    "coco": sets.write_coco,
    "coco-runs": functools.partial(sets.write_coco, as_runs=True),
    "coco-splits": sets.write_coco_splits,
    "yolo": sets.write_yolo,
    "yolo-roboflow": functools.partial(sets.write_yolo, folder="{split}/{part}", settings=ROBOFLOW),
    "yolo-moved": functools.partial(
        sets.write_yolo, settings=(r"train: C:\sets\images\train", "val: /srv/sets/images/val/")
    ),
    "voc": sets.write_voc,
    "cvat": functools.partial(sets.write_voc, as_cvat=True),
}
EXACT = ("coco-runs", "voc", "cvat")


def opened(root, **options):
    return open_folder(root, FolderOptions(**options))


def masks_in(root, **options):
    """By number, with the classes numbered as the scene's are."""
    data = opened(root, **{"held_out_share": 1, "known_classes": NAMES, **options})
    return {int(Path(sample.name).stem): sample.load()[1] for sample in data.held_out}


def numbers_of(samples):
    return sorted(int(Path(sample.name).stem) for sample in samples)


def edit(path, change):
    document = json.loads(path.read_text(encoding="utf-8"))
    change(document)
    write_json(path, document)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_scene_to_within_its_outlines(tmp_path, form):
    FORMS[form](tmp_path)
    data, masks = opened(tmp_path), masks_in(tmp_path)
    assert sorted(data.class_names) == sorted(NAMES) and sorted(masks) == list(NUMBERS)
    for number, mask in masks.items():
        true = numbered(number)
        # A sharp corner ends two pixels beyond the last centre that it holds.
        is_edge = ndimage.maximum_filter(true, 5) != ndimage.minimum_filter(true, 5)
        compared = np.ones(SIZE, bool) if form in EXACT else ~is_edge
        np.testing.assert_array_equal(mask[compared], true[compared])
    for sample in data.training:
        expected = sets.photograph(int(Path(sample.name).stem))
        np.testing.assert_array_equal(sample.load()[0][..., 0], expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_read_like_clean_ones(tmp_path, form, encoding):
    FORMS[form](tmp_path)
    clean = opened(tmp_path)
    for path in tmp_path.rglob("*.[jty]*"):
        path.write_bytes((path.read_text("utf-8") + "\n").replace("\n", "\r\n").encode(encoding))
    again = opened(tmp_path)
    assert (again.fingerprint, again.class_names) == (clean.fingerprint, clean.class_names)


@pytest.mark.parametrize("form", ["yolo", "yolo-roboflow", "yolo-moved", "voc"])
def test_a_given_split_is_kept(tmp_path, form):
    FORMS[form](tmp_path)
    assert numbers_of(opened(tmp_path).held_out) == [6, 7]


def test_validation_is_the_other_split_or_part_of_training(tmp_path):
    sets.write_coco_splits(tmp_path / "three")
    data = opened(tmp_path / "three", validation_share=0.2, held_out_split="test")
    assert [numbers_of(data.validation), numbers_of(data.held_out)] == [[4, 5], [6, 7]]
    sets.write_coco(tmp_path / "one")
    plain, data = (opened(tmp_path / "one", validation_share=share) for share in (0, 0.3))
    assert numbers_of(data.held_out) == numbers_of(plain.held_out)
    assert numbers_of([*data.training, *data.validation]) == numbers_of(plain.training)
    assert any(one.defective for one in data.validation) and data.fingerprint != plain.fingerprint


def test_mvtec_gets_a_split_with_defects_on_both_sides(tmp_path):
    sets.write_mvtec(tmp_path / "bottle")
    data = opened(tmp_path)
    assert data.class_names == ["cut", "dent"] and "MVTec AD" in data.description
    assert all(any(one.defective for one in part) for part in (data.training, data.held_out))
    for number, mask in masks_in(tmp_path / "bottle", known_classes=()).items():
        np.testing.assert_array_equal(mask, (numbered(number) > 0) * (0, 2, 1, 1)[number % 4])
    (tmp_path / "bottle/ground_truth/cut/2_mask.png").unlink()
    with pytest.raises(DataError, match=r"test/cut/2\.png: .* has no .*2_mask\.png"):
        opened(tmp_path)


def test_labelmes_other_shapes_and_reserved_labels(tmp_path):
    sets.write_labelme(tmp_path)
    png = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(png, "PNG")
    shapes = [
        ("dent", "rectangle", [[9, 9], [2, 2]]),
        ("_background_", "rectangle", [[4, 4], [5, 5]]),
        ("__ignore__", "circle", [[30, 10], [33, 14]]),
        ("dent", "linestrip", [[2, 30], [20, 30], [30, 30]]),
        ("dent", "point", [[48, 30]]),
        ("dent", "mask", [[50, 2], [52, 4]]),
    ]
    bitmap = base64.b64encode(png.getvalue()).decode()
    listed = [dict(zip(("label", "shape_type", "points"), one), mask=bitmap) for one in shapes]
    edit(tmp_path / "0.json", lambda document: document.update(shapes=listed))
    mask = masks_in(tmp_path)[0]
    assert mask[:12, :12].sum() == 64 - 4 and mask[:, 10].sum() == 10
    assert [mask[10, 34], mask[10, 36], mask[34, 48], mask[36, 48]] == [255, 0, 1, 0]
    np.testing.assert_array_equal(mask[2:5, 50:53], np.eye(3))


def test_packed_run_lengths_are_those_of_pycocotools(tmp_path):
    sets.write_coco(tmp_path)
    packed = {
        "size": list(SIZE),
        "counts": "\\63U16J7I7I2NO2M2O1O1N2O1N3N1O1N2O1N3N1N2ObV1",
    }  # Its encoding of the first triangle.
    file = tmp_path / "annotations/instances_default.json"
    edit(file, lambda document: document["annotations"][0].update(segmentation=packed))
    np.testing.assert_array_equal(masks_in(tmp_path)[1], numbered(1))


def change_shape(**fields):
    return lambda root: edit(root / "2.json", lambda one: one["shapes"][1].update(fields))


def change_annotation(**fields):
    file = "annotations/instances_default.json"
    return lambda root: edit(root / file, lambda one: one["annotations"][2].update(fields))


def change_line(line):
    return lambda root: write_lines(root / "labels/train/2.txt", ["", line])


def runs(counts, size=SIZE):
    return change_annotation(segmentation={"size": list(size), "counts": counts})


SHAPE, ANNOTATION, LINE = (
    r"2\.json, shapes\[1\]: ",
    r"json, annotations\[2\]: ",
    r"2\.txt, line 2: ",
)
FAULTS = [
    ("labelme", change_shape(points=[[1, 2], [3, 4]]), SHAPE + "a polygon needs at least 3"),
    ("labelme", change_shape(points=[[1, "2"]] * 3), SHAPE + "its points must be pairs"),
    ("labelme", change_shape(points=[[1, float("nan")]] * 3), SHAPE + "the coordinate nan"),
    ("labelme", change_shape(points=[[1, 1e30]] * 3), SHAPE + "the coordinate 1e"),
    ("labelme", change_shape(points=[[99, 1]] * 3), SHAPE + "lies outside"),
    ("labelme", change_shape(shape_type="cuboid"), SHAPE + "shape_type 'cuboid'"),
    ("labelme", change_shape(label="\x1b[2J"), SHAPE + "a class needs a name"),
    ("labelme", change_shape(label=None), SHAPE + '"label" is missing'),
    ("labelme", lambda root: (root / "2.json").write_text('{"shapes": ['), r"2\.json, line 1, col"),
    ("labelme", lambda root: (root / "2.json").unlink(), r"2\.png: has no LabelMe file"),
    ("labelme", lambda root: (root / "2.png").unlink(), r"2\.json: its image"),
    (
        "labelme",
        lambda root: edit(root / "2.json", lambda one: one.update(imageWidth=99)),
        r"2\.json: was drawn on 99 x 40",
    ),
    ("coco", change_annotation(category_id=3), ANNOTATION + "the file has no category 3"),
    ("coco", change_annotation(segmentation=[[1, 2, 3]]), ANNOTATION + "its points must be"),
    ("coco", change_annotation(segmentation=[], bbox=[1, 1, 4, 4]), ANNOTATION + "is a box"),
    ("coco", runs([5, 10**15]), ANNOTATION + "its run lengths do not add up"),
    ("coco", runs("a~"), ANNOTATION + '"counts" is not'),
    ("coco", runs([2240], SIZE[::-1]), ANNOTATION + r"its size is \[56, 40\]"),
    ("coco", lambda root: (root / "images/2.png").unlink(), r"images\[2\]: 2\.png is not under"),
    ("yolo", change_line("0 12 3 20 3 20 9"), LINE + "coordinates go from 0 to 1, and one is 12"),
    ("yolo", change_line("2 .1 .1 .5 .1 .5 .5"), LINE + "there is no class 2"),
    ("yolo", change_line("0 0,1 0,1 0,5 0,1 0,5 0,5"), LINE + "expected a class"),
    ("yolo", change_line("0 .1 .1 .5 .1 .5"), LINE + "its points must be pairs"),
    ("yolo", change_line("0 .5 .5 .2 .2"), LINE + "is a box"),
    ("yolo", lambda root: (root / "images/train/2.png").unlink(), r"2\.txt: no image has"),
    (
        "voc",
        lambda root: save(root / "SegmentationClass/2.png", 3 * numbered(2)),
        r"2\.png: has the value 3 at x=\d+, y=\d+, which .*class_names\.txt",
    ),
    (
        "cvat",
        lambda root: save(root / "SegmentationClass/2.png", palette()[numbered(2)]),
        r"2\.png: has the colour #800000",
    ),
    ("voc", lambda root: (root / "SegmentationClass/2.png").unlink(), r"2\.png: has no mask"),
]


@pytest.mark.parametrize("form, damage, message", FAULTS)
def test_a_fault_is_named_and_skipping_it_never_makes_a_clean_image(
    tmp_path, form, damage, message
):
    FORMS[form](tmp_path)
    damage(tmp_path)
    with pytest.raises(DataError, match=message):
        opened(tmp_path)
    assert sorted(masks_in(tmp_path, skip_bad_records=True)) == [0, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "form, damage, extent",
    [
        ("coco", change_annotation(segmentation=[], bbox=[42, 10, 7, 10]), [42, 10, 48, 19, 70]),
        ("yolo", change_line("1 0.8125 0.375 0.125 0.25"), [42, 10, 49, 20, 88]),
    ],
)
def test_boxes_are_filled_on_request(tmp_path, form, damage, extent):
    FORMS[form](tmp_path)
    damage(tmp_path)
    rows, columns = np.nonzero(masks_in(tmp_path, fills_boxes=True)[2] == 2)
    assert [columns.min(), rows.min(), columns.max(), rows.max(), len(rows)] == extent


def test_several_forms_are_a_question_and_a_file_can_be_named(tmp_path):
    sets.write_voc(tmp_path / "voc")
    sets.write_coco(tmp_path / "coco")
    with pytest.raises(DataError, match="--set layout=voc or --set layout=coco"):
        opened(tmp_path)
    chosen = opened(tmp_path, layout="coco")
    assert all(sample.name.startswith("coco/") for sample in chosen.training)
    file = tmp_path / "coco/annotations/instances_default.json"
    assert opened(file).fingerprint == chosen.fingerprint


def test_ignored_pixels_and_the_settings_of_classes(tmp_path):
    sets.write_voc(tmp_path)
    true = numbered(2)
    true[:3] = 255
    save(tmp_path / "SegmentationClass/2.png", paletted(true, palette()))
    np.testing.assert_array_equal(masks_in(tmp_path)[2], true)
    merged = masks_in(tmp_path, classes="merged", known_classes=())[2]
    np.testing.assert_array_equal(merged, np.where(true == 2, 1, true))
    other = opened(tmp_path, known_classes=["rust", NAMES[1]])
    assert other.class_names == ["rust", NAMES[1], NAMES[0]]
    assert palette()[[1, 15, 255]].tolist() == [[128, 0, 0], [192, 128, 128], [224, 224, 192]]


@pytest.mark.parametrize("is_coloured", [False, True])
def test_classes_without_names_are_told_apart_on_request(tmp_path, is_coloured):
    for number in NUMBERS:
        save(tmp_path / f"images/{number}.png", sets.photograph(number))
        mask = np.array([(0, 0, 0), (0, 0, 9), (7, 0, 0)] if is_coloured else [0, 3, 8], np.uint8)
        save(tmp_path / f"masks/{number}.png", mask[numbered(number)])
    assert not opened(tmp_path).class_names
    names = opened(tmp_path, classes="all").class_names
    assert names == (["#000009", "#070000"] if is_coloured else ["3", "8"])
    np.testing.assert_array_equal(
        masks_in(tmp_path, classes="all", known_classes=())[2], numbered(2)
    )


@pytest.mark.parametrize("has_yaml", [False, True])
def test_stray_pictures_beside_yolo_are_not_clean_examples(tmp_path, has_yaml):
    sets.write_yolo(tmp_path, "{split}/{part}", ("train: train", "val: val"))
    if not has_yaml:
        (tmp_path / "data.yaml").unlink()
    for name in ("runs/segment/train/99.png", "preview/1.png"):
        save(tmp_path / name, sets.photograph(0))
    data = opened(tmp_path)
    assert numbers_of([*data.training, *data.held_out]) == list(NUMBERS)
    assert "not used: preview/, runs/segment/train/" in data.description


def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path):
    sets.write_coco_splits(tmp_path / "splits")
    save(tmp_path / "splits/train/4.png", sets.photograph(0))
    (tmp_path / "splits/valid/4.png").unlink()
    document = sets.coco_document([1, 2])
    for image in document["images"]:
        image["file_name"] = f"photos/{image['file_name']}"
    write_json(tmp_path / "one/annotations.json", document)
    for name in ("photos/1.png", "Visualization/2.png"):
        save(tmp_path / "one" / name, sets.photograph(1))
    for name in ("splits", "one"):
        with pytest.raises(DataError, match=r"images\[\d\]: \S*\.png is not under"):
            opened(tmp_path / name)


def test_roboflows_parent_category_is_no_class(tmp_path):
    def add_parent(document):
        listed = [{**one, "supercategory": "parts"} for one in document["categories"]]
        document["categories"] = [{"id": 0, "name": "parts", "supercategory": "none"}, *listed]

    sets.write_coco(tmp_path)
    edit(tmp_path / "annotations/instances_default.json", add_parent)
    assert opened(tmp_path).class_names == NAMES


def test_labelme_keeps_clean_namesakes_and_passes_over_its_own_exports(tmp_path):
    sets.write_labelme(tmp_path / "bad")
    save(tmp_path / "good/1.png", sets.photograph(8))
    for number in NUMBERS:
        for name in ("img", "label", "label_viz"):
            save(tmp_path / f"bad/{number}_json/{name}.png", numbered(number))
    data = opened(tmp_path, held_out_share=1, missing_mask_is_clean=True)
    assert [one.name for one in data.held_out] == [f"bad/{n}.png" for n in NUMBERS] + ["good/1.png"]


def test_one_class_in_other_data_keeps_its_name_and_one_name_refuses_no_colour(tmp_path):
    for number in NUMBERS:
        save(tmp_path / f"images/{number}.png", sets.photograph(number))
        save(tmp_path / f"masks/{number}.png", (numbered(number) > 0) * np.uint8(2))
    assert masks_in(tmp_path, classes="all", known_classes=["1", "2"])[1].max() == 2
    write_lines(tmp_path / "class_names.txt", ["background", "crack"])
    assert "does not fit the masks" in opened(tmp_path).description


def test_mvtecs_masks_get_no_prediction(tmp_path):
    sets.write_mvtec(tmp_path / "in")
    assert len(plan_predictions(tmp_path / "in", tmp_path / "out")) == len(NUMBERS)
