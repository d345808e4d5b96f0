"""Where annotation tools differ: which shape lies on top, what a path means, what 0 is."""

import cProfile
import pstats
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as pycocotools

from gradwire.errors import DataError
from gradwire.pipelines.classification.formats import open_images, open_unlabelled
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.conventions import Conventions
from gradwire.pipelines.io.image_files import Listing
from gradwire.pipelines.segmentation.annotations.folder import Folder
from tests.estimators.models import task_of
from tests.pipelines import annotated_sets as sets
from tests.pipelines.annotated_sets import write_json, write_lines
from tests.pipelines.image_sets import save, spot, texture
from tests.pipelines.test_annotations import edit, numbers_of, opened

SIZE = 64, 64
VERSION_1 = Conventions(1)


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


CHIP, PANEL = box(20, 20, 30, 30), box(5, 5, 60, 60)


def coco_of(names, *annotations):
    """Every image gets each annotation."""
    return {
        "images": [{"id": at, "file_name": name} for at, name in enumerate(names)],
        "categories": [{"id": 1, "name": "chip"}, {"id": 2, "name": "panel"}],
        "annotations": [
            {"image_id": at, "category_id": 1, **one}
            for at in range(len(names))
            for one in annotations
        ],
    }


def write_coco(root, *annotations, names=("0.png",)):
    for number, name in enumerate(names):
        save(root / name, texture(number, SIZE))
    write_json(root / "coco.json", coco_of(names, *annotations))


def write_yolo(root, *rows, split="train", count=1):
    for number in range(count):
        save(root / f"images/{split}/{number}.png", texture(number, SIZE))
        write_lines(root / f"labels/{split}/{number}.txt", [" ".join(map(str, r)) for r in rows])


def mask_in(root, **options):
    (sample,) = opened(root, held_out_share=1, **options).held_out
    return sample.load()[1]


def test_smaller_shapes_lie_on_top_except_in_labelme(tmp_path):
    coco, yolo, labelme = (tmp_path / name for name in ("coco", "yolo", "labelme"))
    write_coco(coco, {"segmentation": [CHIP]}, {"segmentation": [PANEL], "category_id": 2})
    write_yolo(yolo, [0, *np.divide(CHIP, 64)], [1, *np.divide(PANEL, 64)])
    save(labelme / "0.png", texture(0, SIZE))
    shapes = [{"label": "chip", "points": CHIP}, {"label": "panel", "points": PANEL}]
    write_json(labelme / "0.json", {"shapes": shapes})
    assert [np.sum(mask_in(root) == 1) for root in (coco, yolo, labelme)] == [100, 121, 0]
    assert [np.sum(mask_in(root, conventions=VERSION_1) == 1) for root in (coco, yolo)] == [0, 0]


def test_cocos_masks_are_those_of_pycocotools(tmp_path):
    write_coco(tmp_path, {"segmentation": [box(10, 10, 12, 50)]})
    assert [mask_in(tmp_path).sum(), mask_in(tmp_path, conventions=VERSION_1).sum()] == [80, 123]
    pieces = np.random.RandomState(0).uniform(-3, 67, (2, 10)).tolist()
    bbox = [3.3, 40.5, 9.4, 7.1]
    for annotation, runs in [
        ({"segmentation": pieces}, pycocotools.frPyObjects(pieces, *SIZE)),
        ({"bbox": bbox}, pycocotools.frPyObjects(np.array([bbox]), *SIZE)),
    ]:
        write_coco(tmp_path, annotation)
        expected = pycocotools.decode(pycocotools.merge(runs))
        np.testing.assert_array_equal(mask_in(tmp_path, fills_boxes=True), expected)


def test_a_stray_piece_is_passed_over(tmp_path):
    write_coco(tmp_path, {"segmentation": [[40, 40, 41, 40], CHIP, [7, 7], []]})
    assert mask_in(tmp_path).sum() == 100


def test_cvats_box_is_turned_clockwise(tmp_path):
    write_coco(tmp_path, {"bbox": [12, 30, 40, 4], "attributes": {"rotation": 45}})
    mask = mask_in(tmp_path, fills_boxes=True)
    assert [mask[20, 20], mask[43, 43], mask[43, 20], mask[32, 14]] == [1, 1, 0, 0]
    assert mask.sum() == pytest.approx(160, rel=0.2)


@pytest.mark.parametrize(
    "annotation, message",
    [
        ({"segmentation": [box(0.2, 0.2, 0.6, 0.6)]}, "its coordinates go from 0 to 1"),
        ({"bbox": [0.2, 0.2, 0.4, 0.4]}, "its coordinates go from 0 to 1"),
        ({"bbox": CHIP}, '"bbox" must be x, y, width and height'),
        ({"segmentation": [box(0, 0, 90_000, 90_000) * 9]}, "its outline is over"),
    ],
)
def test_what_would_give_a_nonsense_mask_is_refused(tmp_path, annotation, message):
    write_coco(tmp_path, annotation)
    with pytest.raises(DataError, match=rf"annotations\[0\]: {message}"):
        mask_in(tmp_path, fills_boxes=True)


@pytest.mark.parametrize(
    "keypoints", [[0.5, 0.55, 0.6, 0.45], [0.5, 0.55, 1, 0, 0, 0], [0.5, 0.55, 2, 0.6, 0.45, 2]]
)
def test_keypoints_are_no_outline(tmp_path, keypoints):
    write_yolo(tmp_path, [0, 0.5, 0.5, 0.25, 0.125, *keypoints])
    with pytest.raises(DataError, match="line 1: is a box with keypoints"):
        mask_in(tmp_path)
    write_lines(tmp_path / "data.yaml", ["names: [hand]", f"kpt_shape: [2, {len(keypoints) // 2}]"])
    with pytest.raises(DataError, match="line 1: is a box without an outline"):
        mask_in(tmp_path)
    assert mask_in(tmp_path, fills_boxes=True).sum() == 17 * 9


def test_an_image_that_is_listed_twice_gets_the_shapes_of_both(tmp_path):
    write_coco(tmp_path, {"segmentation": [CHIP]}, names=["0.png", "0.png"])
    other = [box(40, 40, 45, 45)]
    edit(tmp_path / "coco.json", lambda one: one["annotations"][1].update(segmentation=other))
    assert mask_in(tmp_path).sum() == 125


def test_images_may_lie_beside_their_file_and_in_images(tmp_path):
    write_coco(tmp_path / "valid", {"segmentation": [CHIP]}, names=["0.png", "images/1.png"])
    edit(tmp_path / "valid/coco.json", lambda one: one["images"][1].update(file_name="1.png"))
    assert numbers_of(opened(tmp_path, held_out_share=1).held_out) == [0, 1]


def test_cvats_subsets_may_share_file_names(tmp_path):
    for number, subset in enumerate(["day_shift", "night"], 1):
        save(tmp_path / f"images/{subset}/0.png", texture(number, SIZE))
        document = coco_of(["0.png"], {"segmentation": [CHIP], "category_id": number})
        write_json(tmp_path / f"annotations/instances_{subset}.json", document)
    found = {one.name: one.load()[1].max() for one in opened(tmp_path, held_out_share=1).held_out}
    assert found == {"images/day_shift/0.png": 1, "images/night/0.png": 2}


@pytest.mark.parametrize(
    "name, near",
    [
        ("clip{}/img/1.png", "all.json"),
        (r"D:\old\clip{}\img\1.png", "all.json"),
        ("1.png", "clip{}/notes/1.json"),
    ],
)
def test_namesakes_are_found_with_linear_work(name, near):
    root = Path("/generated")

    def find_all(count):
        images = [root / f"clip{number}/img/1.png" for number in range(count)]
        folder = Folder(root, Listing(images, []), BadRecords(False))
        for at, image in enumerate(images):
            assert folder.find_image("", name.format(at), root / near.format(at), None) == image

    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(find_all, count)
        return pstats.Stats(profile).total_calls

    assert calls(200) < 4.2 * calls(50)


@pytest.fixture
def two_sets(tmp_path):
    for name, count in (("line_a", 1), ("line_b", 2)):
        for split in ("train", "val"):
            write_yolo(tmp_path / name, [0, *np.divide(CHIP, 64)], split=split, count=count)
    return tmp_path


SPLITS = ["train: images/train", "val: images/val"]


@pytest.mark.parametrize(
    "file, lines",
    [
        ("b.yaml", ["path: line_b", *SPLITS]),
        ("b.yaml", [r"path: C:\sets\line_b", *SPLITS]),
        ("b.yaml", ["path: line_b", "train: ../images/train", "val: [images/val]", "test: null"]),
        ("line_a/b.yaml", ["path: ../line_b", *SPLITS]),
        ("line_a/b.yaml", ["train: ../line_b/images/train", "val: ../line_b/images/val"]),
        ("line_b/b.yaml", ["path: ../datasets/renamed", *SPLITS]),
    ],
)
def test_a_yaml_file_leads_to_its_own_set(two_sets, file, lines):
    write_lines(two_sets / file, [*lines, "nc: 2"])
    data = opened(two_sets / file)
    assert data.class_names == ["class_0", "class_1"]
    for split, samples in (("train", data.training), ("val", data.held_out)):
        assert numbers_of(samples) == [0, 1]
        assert all(f"images/{split}/" in sample.name for sample in samples)


@pytest.mark.parametrize(
    "lines, message",
    [
        (SPLITS, r"images/train may be \S+line_a\S+ or \S+line_b"),
        (["path: line_c", *SPLITS], r"`train` names \S+line_c/images/train"),
        (["path: line_b", SPLITS[0], "val: images/vla"], "`val` leads to no labelled images"),
    ],
)
def test_another_set_or_split_never_stands_in(two_sets, lines, message):
    write_lines(two_sets / "b.yaml", [*lines, "names: [chip]"])
    with pytest.raises(DataError, match=message):
        opened(two_sets / "b.yaml")


@pytest.mark.parametrize("line", ["nc: 1", "names:"])
def test_a_split_of_a_yaml_file_without_names_is_kept(tmp_path, line):
    for split, count in (("monday", 3), ("friday", 2)):
        write_yolo(tmp_path, [0, *np.divide(CHIP, 64)], split=split, count=count)
    write_lines(tmp_path / "data.yaml", ["train: images/monday", "val: images/friday", line])
    held_out = [one.name for one in opened(tmp_path).held_out]
    assert held_out == ["images/friday/0.png", "images/friday/1.png"]


def test_yolos_names_may_end_in_blank_lines_and_must_agree(tmp_path):
    write_yolo(tmp_path, [1, *np.divide(CHIP, 64)])
    write_lines(tmp_path / "classes.txt", ["scratch", "dent", "  ", "\t"])
    assert opened(tmp_path, held_out_share=1).class_names == ["scratch", "dent"]
    write_lines(tmp_path / "labels/train/classes.txt", ["dent", "scratch"])
    with pytest.raises(DataError, match="name other classes"):
        mask_in(tmp_path)


def test_versions_of_a_photograph_stay_on_one_side(tmp_path):
    names = [f"c{n % 2}/part{n}_png.rf.{n}{version}.png" for n in range(10) for version in "abc"]
    write_coco(tmp_path, {"segmentation": [CHIP]}, names=names)

    def parts(paths):
        return [Path(path).name.partition("_")[0] for path in paths]

    data = opened(tmp_path, validation_share=0.25)
    sides = [parts(one.name for one in side) for side in (data.held_out, data.validation)]
    for images in (open_images(tmp_path).held_out, open_unlabelled(tmp_path).held_out):
        sides.append(parts(images.read(at).place for at in range(len(images))))
    assert [(len(side), len(set(side))) for side in sides] == [(6, 2)] * 4
    assert len(set(parts(one.name for one in opened(tmp_path, conventions=VERSION_1).held_out))) > 2


COLOURS = np.array([(0, 0, 0), (200, 0, 0), (0, 200, 0), (0, 0, 200)], np.uint8)
CVAT = ["rust:200,0,0::", "dent:0,200,0::", "paint:0,0,200::"]


@pytest.mark.parametrize(
    "file, lines",
    [
        ("_classes.csv", ["Pixel Value, Class", "0, background", "1, rust", "2, dent", "3, paint"]),
        ("_classes.csv", ["Pixel Value;Class", "3;paint", "0;metal", "1;rust", "2;dent"]),
        ("_classes.csv", ["Value,Class", "0E+00,bg", "1E+00,rust", "2E+00,dent", "3E+00,paint"]),
        ("class_names.txt", ["unlabeled", "rust", "dent", "paint"]),
        ("class_names.txt", ["ignore", "rust", "dent", "paint"]),
        ("class_names.txt", ["__ignore__", "_background_", "rust", "dent", "paint"]),
        ("class_names.txt", ["rust", "dent", "paint"]),
        ("labelmap.txt", ["Hintergrund:0,0,0::", *CVAT]),
        ("labelmap.txt", [*CVAT, "metal:0,0,0::"]),
    ],
)
def test_black_or_0_is_the_background_in_any_label_map(tmp_path, file, lines):
    numbers = (np.arange(64 * 64).reshape(SIZE) // 1024).astype(np.uint8)
    save(tmp_path / "0.png", texture(0, SIZE))
    save(tmp_path / "0_mask.png", COLOURS[numbers] if file == "labelmap.txt" else numbers)
    write_lines(tmp_path / file, lines)
    assert opened(tmp_path, held_out_share=1).class_names == ["rust", "dent", "paint"]
    np.testing.assert_array_equal(mask_in(tmp_path), numbers)


def test_roboflows_table_is_never_read_as_a_list_of_names(tmp_path):
    sets.write_voc(tmp_path)
    (tmp_path / "class_names.txt").unlink()
    write_lines(tmp_path / "_classes.csv", ["Pixel Value", "0", "1", "2"])
    with pytest.raises(DataError, match="_classes.csv: needs a number and a name on each line"):
        opened(tmp_path)


def test_a_garbled_colour_is_no_part_of_a_name(tmp_path):
    sets.write_voc(tmp_path, as_cvat=True)
    write_lines(tmp_path / "labelmap.txt", ["background:0,0,0::", "dent:250;50;83::"])
    with pytest.raises(DataError, match="line 2: expected name:red,green,blue"):
        opened(tmp_path)


def test_a_job_leaves_out_the_ignore_of_masks_without_names(tmp_path):
    numbers = np.pad(np.pad(np.full((30, 30), 15, np.uint8), 2, constant_values=255), 15)
    save(tmp_path / "0.png", texture(0, SIZE))
    save(tmp_path / "0_mask.png", numbers)
    for saved, defect, ignored in (({}, 1, 255), ({"reading_version": 1}, 255, 0)):
        (sample,) = task_of("unet", held_out_share=1, **saved).open_data(tmp_path, False).held_out
        assert sample.load()[1][32, [0, 16, 32]].tolist() == [0, ignored, defect]


def test_older_labelmes_folder_of_masks_is_read(tmp_path):
    sets.write_voc(tmp_path)
    expected = opened(tmp_path).fingerprint
    (tmp_path / "SegmentationClass").rename(tmp_path / "SegmentationClassPNG")
    (tmp_path / "SegmentationClass").mkdir()
    np.save(tmp_path / "SegmentationClass/0.npy", sets.numbered(0))
    assert opened(tmp_path).fingerprint == expected


@pytest.mark.parametrize(
    "file, line, message",
    [
        ("via.json", '{"0.png1": {"regions": [{"shape_attributes": {}}]}}', "VIA.*as COCO"),
        ("via.csv", "filename,region_shape_attributes", "VIA.*as COCO"),
        ("tasks.json", '[{"result": [{"from_name": "label"}]}]', "Label Studio.*as COCO"),
        ("obj.names", "chip", "YOLO 1.1.*rename this file classes.txt"),
    ],
)
def test_a_form_that_is_not_read_is_named_with_a_remedy(tmp_path, file, line, message):
    save(tmp_path / "obj_train_data/0.png", texture(0, SIZE))
    write_lines(tmp_path / "obj_train_data/0.txt", ["0 0.5 0.5 0.25 0.125"])
    write_lines(tmp_path / file, [line])
    with pytest.raises(DataError, match=f"{file}: .*{message}"):
        opened(tmp_path)
    (tmp_path / file).rename(tmp_path / "classes.txt")
    write_lines(tmp_path / "classes.txt", ["chip"])
    assert mask_in(tmp_path, fills_boxes=True).sum() == 17 * 9


def test_mvtec_ad_2_is_named_with_a_remedy_that_works(tmp_path):
    for number in range(3):
        for part in ("train/good", "test_private", "test_public/good", "test_public/bad"):
            save(tmp_path / f"can/{part}/{number}_regular.png", texture(number + 9 * len(part)))
        save(tmp_path / f"can/test_public/ground_truth/bad/{number}_regular_mask.png", spot(number))
    with pytest.raises(DataError, match=r"MVTec AD 2.*--data \S+can/test_public --set missing_"):
        opened(tmp_path)
    data = opened(tmp_path / "can/test_public", missing_mask_is_clean=True, held_out_share=1)
    assert [one.defective for one in data.held_out] == [True] * 3 + [False] * 3
