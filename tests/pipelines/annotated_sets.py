"""One generated scene for each image, saved as each annotation tool saves it."""

import base64
import itertools
import json

import numpy as np
from skimage.draw import polygon2mask

from tests.pipelines.image_sets import paletted, save, texture

SIZE = HEIGHT, WIDTH = 40, 56
NAMES = ["dent", "Riß, tief"]
COLOURS = [(0, 0, 0), (250, 50, 83), (61, 61, 245)]
NUMBERS = range(8)


def polygons(number):
    """(class from 1, corners as x and y). Every fourth image is clean."""
    triangle = [[4 + number, 3.5], [25.25, 6 + number], [9, 30]]
    kite = [[30, 20], [41, 8 + number], [52.5, 21], [40, 36]]
    return [(1, triangle), (2, kite)][: (0, 1, 2, 2)[number % 4]]


def numbered(number):
    """The oracle: a pixel belongs to the polygon that holds its centre."""
    mask = np.zeros(SIZE, np.uint8)
    for kind, corners in polygons(number):
        mask[polygon2mask(SIZE, np.array(corners)[:, ::-1] - 0.5)] = kind
    return mask


def photograph(number):
    return texture(number, SIZE) // 2 + 60 * numbered(number)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_labelme(root, embedded=False):
    for number in NUMBERS:
        image = save(root / f"{number}.png", photograph(number))
        shapes = [
            {"label": NAMES[kind - 1], "points": corners, "shape_type": "polygon"}
            for kind, corners in polygons(number)
        ]
        data = base64.b64encode(image.read_bytes()).decode() if embedded else None
        document = {"shapes": shapes, "imagePath": f"..\\old\\{number}.png", "imageData": data}
        write_json(
            root / f"{number}.json", {**document, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        )
        if embedded:
            image.unlink()


def runs_of(mask):
    runs = [len(list(run)) for _, run in itertools.groupby(mask.ravel(order="F"))]
    return [0] * int(mask[0, 0]) + runs


def coco_document(numbers, as_runs=False):
    return {
        "images": [
            {"id": number, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH}
            for number in numbers
        ],
        "categories": [{"id": 7 * kind, "name": name} for kind, name in enumerate(NAMES, 1)],
        "annotations": [
            {
                "image_id": number,
                "category_id": 7.0 * kind if as_runs else 7 * kind,
                "segmentation": {"size": list(SIZE), "counts": runs_of(numbered(number) == kind)}
                if as_runs
                else [np.ravel(corners).tolist()],
            }
            for number in numbers
            for kind, corners in polygons(number)
        ],
    }


def write_coco(root, as_runs=False):
    for number in NUMBERS:
        save(root / "images" / f"{number}.png", photograph(number))
    write_json(root / "annotations" / "instances_default.json", coco_document(NUMBERS, as_runs))


def write_coco_splits(root):
    for split, numbers in (("train", NUMBERS[:4]), ("valid", NUMBERS[4:6]), ("test", NUMBERS[6:])):
        for number in numbers:
            save(root / split / f"{number}.png", photograph(number))
        write_json(root / split / "_annotations.coco.json", coco_document(numbers))


def write_yolo(root, folder="{part}/{split}", settings=("train: images/train", "val: images/val")):
    for number in NUMBERS:
        split = "train" if number < 6 else "val"
        images, labels = (
            root / folder.format(part=one, split=split) for one in ("images", "labels")
        )
        save(images / f"{number}.png", photograph(number))
        lines = [
            " ".join(map(str, [kind - 1, *np.ravel(np.array(corners) / SIZE[::-1])]))
            for kind, corners in polygons(number)
        ]
        if number:  # A clean image has an empty file, or none.
            write_lines(labels / f"{number}.txt", lines)
    write_lines(root / "data.yaml", [*settings, "names:", *(f"  - {name}" for name in NAMES)])


def write_voc(root, as_cvat=False):
    for number in NUMBERS:
        save(root / "JPEGImages" / f"{number}.png", photograph(number))
        save(root / "SegmentationObject" / f"{number}.png", 9 * numbered(number))
        mask = paletted(numbered(number), [(0, 0, 0), (128, 0, 0), (0, 128, 0)])
        colours = np.array(COLOURS, np.uint8)[numbered(number)]
        save(root / "SegmentationClass" / f"{number}.png", colours if as_cvat else mask)
    lists = root / "ImageSets" / "Segmentation"
    if as_cvat:
        entries = zip(["background", *NAMES], COLOURS)
        lines = [f"{name}:{','.join(map(str, colour))}::" for name, colour in entries]
        write_lines(root / "labelmap.txt", ["# label:color_rgb:parts:actions", *lines])
        write_lines(lists / "default.txt", NUMBERS)
    else:
        write_lines(root / "class_names.txt", ["_background_", *NAMES])
        for name, numbers in (("train", NUMBERS[:6]), ("val", NUMBERS[6:]), ("trainval", NUMBERS)):
            write_lines(lists / f"{name}.txt", numbers)
        save(root / "JPEGImages" / "for_detection.png", texture(99))


def write_mvtec(root):
    for number in NUMBERS:
        kind = ("good", "dent", "cut", "cut")[number % 4]
        save(root / ("test" if number else "train") / kind / f"{number}.png", photograph(number))
        if kind != "good":
            mask = (numbered(number) > 0) * np.uint8(255)
            save(root / "ground_truth" / kind / f"{number}_mask.png", mask)
