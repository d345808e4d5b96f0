"""One set of generated masks, written in each convention."""

import re

import numpy as np
import pytest
from PIL import Image, ImageFilter

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.mask_rules import check_setting
from gradwire.pipelines.segmentation.reading import FolderOptions
from tests.pipelines.image_sets import paletted, save, texture

SHAPE = (48, 64)
OUTLINE = 4
BLACK, WHITE, CREAM = (0, 0, 0), (255, 255, 255), (224, 224, 192)
CLASSES = [BLACK, (128, 0, 0), (128, 128, 128), (0, 0, 64)]


def clean_set(seed):
    """Maps of the objects 1 to 3, with OUTLINE around them. One is empty and one is full."""
    random, (rows, columns) = np.random.RandomState(seed), np.indices(SHAPE)
    maps = [np.zeros(SHAPE, int) for _ in range(6)]
    for one, numbers in zip(maps, [(1, 2, 3), (2,), (3, 1), (1,)]):
        for place, number in enumerate(numbers):
            distance = np.hypot(rows - random.randint(12, 36), columns - 11 - 21 * place)
            radius = random.uniform(5, 8)
            one[distance < radius + 2] = OUTLINE
            one[distance < radius] = number
    maps[-1][:] = 1
    return maps


def grey(*values, dtype="u1", outline=None):
    """`values` are the background's and the objects'; the last one repeats."""
    table = [*values, *values[-1:] * (4 - len(values)), values[0] if outline is None else outline]
    return lambda objects: np.array(table, dtype)[objects]


def palette(*colours, outline=None):
    table = [*colours, *[BLACK] * (255 - len(colours)), outline or BLACK]
    indices = grey(*range(len(colours)), outline=outline and 255)
    return lambda objects: paletted(indices(objects), table)


def smooth(draw):
    def blurred(objects):
        pixels = draw(objects)
        planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
        soft = [Image.fromarray(one).filter(ImageFilter.GaussianBlur(0.7)) for one in planes]
        return np.dstack(soft).reshape(pixels.shape)

    return blurred


def once_a_jpeg(objects):
    noise = np.random.RandomState(0).rand(*SHAPE) < 0.05
    return grey(0, 255)(objects) ^ (noise & (objects > 0)).astype(np.uint8)


EXACT = {
    "0/255": grey(0, 255),
    "0/1": grey(0, 1),
    "0/128": grey(0, 128),
    "bilevel": grey(0, 1, dtype=bool),
    "numbers": grey(0, 1, 2, 3),
    "numbers with gaps": grey(0, 7, 90, 210),
    "colours made grey": grey(0, 38, 75, 113),
    "15 in an outline": grey(0, 15, outline=255),
    "numbers in an outline": grey(0, 1, 2, 200, outline=255),
    "VOC's colours made grey": grey(0, 38, 75, 147, outline=220),
    "220 as a class": grey(0, 38, 220),
    "16-bit 0/1": grey(0, 1, dtype="u2"),
    "16-bit 0/255": grey(0, 255, dtype="u2"),
    "16-bit 0/65535": grey(0, 65535, dtype="u2"),
    "16-bit numbers": grey(0, 3, 1000, 40000, dtype="u2"),
    "16-bit in an outline of 255": grey(0, 3, 1000, dtype="u2", outline=255),
    "16-bit in an outline of 65535": grey(0, 3, 255, 1000, dtype="u2", outline=65535),
    "int32.tif": grey(0, 1, 300, dtype="i4"),
    "float 0/1.tif": grey(0, 1, dtype="f4"),
    "float 0/255.tif": grey(0, 255, dtype="f4"),
    "float numbers.tif": grey(0, 1, 2, dtype="f4"),
    "rgb 0/1": grey(BLACK, (1, 1, 1)),
    "rgb colours": grey(*CLASSES),
    "rgb colours and white": grey(BLACK, (255, 0, 0), WHITE),
    "rgb in a cream outline": grey(*CLASSES, outline=CREAM),
    "rgb in a white outline": grey(BLACK, (255, 0, 0), (0, 255, 0), outline=WHITE),
    "palette": palette(*CLASSES),
    "palette.gif": palette(*CLASSES),
    "palette in a cream outline": palette(*CLASSES, outline=CREAM),
    "palette in another outline": palette(*CLASSES, outline=(9, 9, 200)),
    "palette without black": palette((68, 1, 84), (253, 231, 37)),
    "palette on white": palette(WHITE, (255, 0, 0), (0, 0, 255)),
    "palette with white first": lambda objects: paletted(grey(1, 0)(objects), [WHITE, BLACK]),
    "opaque rgba": grey((0, 0, 0, 255), (255,) * 4),
    "black on transparent": grey((*WHITE, 0), (*BLACK, 255)),
    "white on transparent": grey((*WHITE, 0), (*WHITE, 255)),
    "faint white on transparent": grey((*WHITE, 0), (*WHITE, 90)),
    "faint red on transparent": grey((*BLACK, 0), (255, 0, 0, 90)),
    "grey with alpha": grey((0, 0), (255, 255)),
}
SOFT = {
    "0/200": grey(0, 200),
    "0/220": grey(0, 220),
    "16/235": grey(16, 235),
    "1/255": grey(1, 255),
    "several whites": grey(0, 255, 254, 250),
    "anti-aliased": smooth(grey(0, 255)),
    "anti-aliased 16-bit": lambda objects: smooth(grey(0, 255))(objects).astype("u2") * 257,
    "anti-aliased float.tif": lambda objects: smooth(grey(0, 255))(objects).astype("f4") / 255,
    "anti-aliased red": smooth(grey(BLACK, (255, 0, 0))),
    "anti-aliased black paint": smooth(grey((*BLACK, 0), (*BLACK, 255))),
    "anti-aliased white paint": smooth(grey((*WHITE, 0), (*WHITE, 255))),
    "anti-aliased red paint": smooth(grey((255, 0, 0, 0), (255, 0, 0, 255))),
    "once a jpeg": once_a_jpeg,
    "lossy.jpg": grey(0, 255),
    "lossy red.jpg": grey(BLACK, (255, 0, 0)),
}
AMBIGUOUS = {
    "255 as a class": (grey(0, 85, 170, 255), "1-255"),
    "0/1 here and 0/255 there": (lambda one: grey(0, 255 if 2 in one else 1)(one), "1-255"),
    "two whites in 16 bits": (
        lambda one: grey(0, 255 if 2 in one else 65535, dtype="u2")(one),
        "1-65535",
    ),
    "white on a ground that is not quite black": (
        lambda one: grey(int(2 in one and 1 not in one), 255)(one),
        "255",
    ),
    "a wide grey border": (grey(0, 255, outline=128), "255"),
    "255 as a palette's class": (
        lambda one: paletted(grey(0, 1, 255)(one), [BLACK] + [(200, 0, 0)] * 255),
        "1-255",
    ),
    "black and red paint": (grey((*BLACK, 0), (255, 0, 0, 255), (*BLACK, 255)), "opacity"),
    "black among a palette's classes": (palette(WHITE, (255, 0, 0), BLACK), "1-254"),
}
UNREADABLE = {
    "1 as the background": (grey(1, 2), "mask_rule=VALUES"),
    "255 as the background": (grey(255, 1), "mask_rule=VALUES"),
    "outlines here and 0/255 there": (
        lambda one: (grey(0, 1, outline=255) if 3 in one else grey(0, 255))(one),
        "more than one reading",
    ),
    "red on white": (grey(WHITE, (255, 0, 0)), "black background"),
    "a photograph": (lambda objects: texture(0, SHAPE), "like a photograph"),
    "smoothed numbers": (smooth(grey(0, 40, 90, 250)), "darker than half|reaches half"),
    "a smoothed outline": (smooth(grey(0, 15, outline=255)), "darker than half"),
    "lossy numbers.jpg": (grey(0, 1, 2), "reaches half"),
    "a lossy outline.jpg": (grey(0, 15, outline=255), "darker than half"),
    "lossy colours.jpg": (grey(BLACK, (255, 0, 0), (0, 0, 90)), "darker colours"),
}


def written(root, name, draw, maps):
    suffix = name[-4:] if name[-4:-3] == "." else ".png"
    for number, objects in enumerate(maps):
        save(root / f"images/{number}.png", texture(number, SHAPE))
        save(
            root / f"masks/{number}{suffix}",
            draw(objects),
            **{".jpg": {"quality": 90}}.get(suffix, {}),
        )
    return root


def read(root, rule="auto"):
    data = open_folder(root, FolderOptions(held_out_share=1, mask_rule=rule))
    return np.stack([sample.load()[1] for sample in data.held_out])


def truth(maps):
    return np.stack([grey(0, 255)(objects) for objects in maps])


@pytest.fixture(params=range(3))
def maps(request):
    return clean_set(request.param)


@pytest.mark.parametrize("name", EXACT)
def test_each_convention_gives_the_clean_masks(tmp_path, maps, name):
    np.testing.assert_array_equal(read(written(tmp_path, name, EXACT[name], maps)), truth(maps))


@pytest.mark.parametrize("name", SOFT)
def test_soft_and_lossy_masks_keep_their_shape(tmp_path, maps, name):
    found, true = read(written(tmp_path, name, SOFT[name], maps)) >= 128, truth(maps) > 0
    assert ((found != true).sum(axis=(1, 2)) <= 0.08 * true.sum(axis=(1, 2))).all()


def test_soft_masks_keep_their_levels(tmp_path, maps):
    draw = SOFT["anti-aliased"]
    np.testing.assert_array_equal(read(written(tmp_path, "", draw, maps)), list(map(draw, maps)))


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_two_readings_are_refused_with_the_setting_that_reads_them(tmp_path, maps, name):
    draw, setting = AMBIGUOUS[name]
    with pytest.raises(DataError) as refusal:
        read(written(tmp_path, name, draw, maps))
    assert setting in re.findall(r"--set mask_rule=(\S+) if", str(refusal.value))
    np.testing.assert_array_equal(read(tmp_path, setting), truth(maps))


@pytest.mark.parametrize("name", UNREADABLE)
def test_masks_that_fit_no_rule_are_refused(tmp_path, maps, name):
    draw, cause = UNREADABLE[name]
    with pytest.raises(DataError, match=cause):
        read(written(tmp_path, name, draw, maps))


def test_the_rule_covers_every_split_and_is_stated(tmp_path, maps):
    draw = EXACT["15 in an outline"]
    written(tmp_path / "train", "", draw, maps)
    written(tmp_path / "val", "", draw, [OUTLINE * (maps[0] > 0)])
    data = open_folder(tmp_path, FolderOptions())
    assert not data.held_out[0].load()[1].any()
    assert 'every value but 0 is a defect, except 255 ("ignore")' in data.description


def test_hundreds_of_numbered_objects_are_no_photograph(tmp_path):
    numbers = np.arange(256).reshape(16, 16).repeat(3, axis=0).repeat(4, axis=1)
    numbers[::3] = 0
    found = read(written(tmp_path, "", np.uint8, [numbers]))
    np.testing.assert_array_equal(found[0], 255 * (numbers > 0))


@pytest.mark.parametrize("draw", [grey(255, 0), grey(1, 0)])
def test_the_advice_on_inverted_masks_reads_them(tmp_path, maps, draw):
    description = open_folder(written(tmp_path, "", draw, maps), FolderOptions()).description
    (setting,) = re.findall(r"mask_rule=(\S+)", description)
    np.testing.assert_array_equal(read(tmp_path, setting), truth(maps))


def test_named_values_pick_classes(tmp_path, maps):
    for name in ("numbers", "palette"):
        found = read(written(tmp_path / name, name, EXACT[name], maps), "1,3-9")
        np.testing.assert_array_equal(found > 0, np.isin(maps, (1, 3)))
    with pytest.raises(DataError, match="holds no numbers"):
        read(written(tmp_path / "rgb", "", EXACT["rgb colours"], maps), "1")


@pytest.mark.parametrize("setting", ["", "soft", "5-1", "1,", "-1", "70000"])
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(UsageError, match="mask_rule must be"):
        check_setting(setting)
