import re

import numpy as np
import pytest

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.reading import FolderOptions
from tests.pipelines.image_sets import save, spot, texture, write_dagm

RAW, CSV = "Train/Label/Labels.txt", "train_list.csv"


def assert_is_the_written_class(data):
    assert (len(data.training), len(data.held_out)) == (6, 4)
    for number, sample in enumerate([*data.training, *data.held_out]):
        image, mask = sample.load()
        assert sample.defective == number % 2
        np.testing.assert_array_equal(image[..., 0], texture(number))
        np.testing.assert_array_equal(mask, spot(number) * (number % 2))


@pytest.mark.parametrize(
    ("stored", "given", "preprocessed"),
    [
        ("Class8", "Class8", False),
        ("Class8", ".", False),
        ("Class8/Class8", "Class8", False),
        ("raw_images/private/Class8", ".", True),
        ("raw_images/private/Class8", "raw_images/private/Class8", True),
    ],
)
def test_layouts(tmp_path, stored, given, preprocessed):
    write_dagm(tmp_path / stored, preprocessed)
    data = open_folder(tmp_path / given, FolderOptions())
    assert_is_the_written_class(data)
    assert f"DAGM Class8 ({'preprocessed' if preprocessed else 'raw'} layout)" in data.description


def test_list_csvs_win_over_labels_txt_and_may_lie_apart_from_the_images(tmp_path):
    folder = tmp_path / "raw_images/private/Class8"
    write_dagm(folder, preprocessed=True)
    (folder / RAW).write_text("not read")
    (tmp_path / "Class8").mkdir()
    for path in list(folder.glob("*.csv")):
        path.rename(tmp_path / "Class8" / path.name)
    assert_is_the_written_class(open_folder(tmp_path, FolderOptions()))


def test_a_list_that_is_not_utf8_is_named(tmp_path):
    write_dagm(tmp_path)
    (tmp_path / RAW).write_bytes(SAVED_AS["title in cp1252"]((tmp_path / RAW).read_text()))
    assert (
        "Labels.txt is read as Windows-1252" in open_folder(tmp_path, FolderOptions()).description
    )


def test_several_classes_are_joined_and_named(tmp_path):
    write_dagm(tmp_path / "Class10")
    write_dagm(tmp_path / "Class2", first=10)
    data = open_folder(tmp_path, FolderOptions())
    assert (
        "Class2, Class10 (raw layout): 12 training images (6 defective), 8 held" in data.description
    )


SAVED_AS = {
    "crlf and bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "title in cp1252": lambda text: f"Prüfung 8\n\n{text}\n\n".encode("cp1252"),
    "semicolons": lambda text: re.sub("[\t,]", ";", text).encode(),
    "quoted": lambda text: re.sub("[^\t,\n]+", r'"\g<0>"', text).encode(),
    "lower case": lambda text: text.lower().encode(),
    "no first line": lambda text: text.split("\n", 1)[1].encode(),
    "flags as decimals": lambda text: re.sub(r"\b([01])\b", r"\1.0", text).encode(),
}


@pytest.mark.parametrize("name", [RAW, CSV])
@pytest.mark.parametrize("form", SAVED_AS)
def test_lists_as_other_programs_save_them(tmp_path, name, form):
    write_dagm(tmp_path, preprocessed=name == CSV)
    (tmp_path / name).write_bytes(SAVED_AS[form]((tmp_path / name).read_text()))
    assert_is_the_written_class(open_folder(tmp_path, FolderOptions()))


def test_csv_columns_are_found_by_their_header(tmp_path):
    write_dagm(tmp_path, preprocessed=True)
    lines = (tmp_path / CSV).read_text().splitlines()
    (tmp_path / CSV).write_text("\n".join(",".join(["x", *row.split(",")[::-1]]) for row in lines))
    assert_is_the_written_class(open_folder(tmp_path, FolderOptions()))


@pytest.mark.parametrize(
    ("line", "text", "cause"),
    [
        (2, "0000\t0", "expected the fields"),
        (3, "0001\tmaybe\t0001.PNG\t0\t0001_label.PNG", "must be 0 or 1, got 'maybe'"),
        (3, "0001\t1\t0001.PNG\t0\t0", "no mask is named"),
        (3, "0001\t0\t0001.PNG\t0\t0", "flagged as clean, but has the mask"),
        (3, "0001\t1\t0001.PNG\t0\tgone.PNG", "gone.PNG does not exist"),
        (3, "0001\t1\tgone.PNG\t0\t0001_label.PNG", "gone.PNG does not exist"),
        (4, "0000\t0\t0000.PNG\t0\t0", "already on line 2"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, text, cause):
    write_dagm(tmp_path)
    lines = (tmp_path / RAW).read_text().splitlines()
    lines[line - 1] = text
    (tmp_path / RAW).write_text("\n".join(lines))
    message = rf"Labels\.txt, line {line}: .*{cause}"
    with pytest.raises(DataError, match=message):
        open_folder(tmp_path, FolderOptions())
    data = open_folder(tmp_path, FolderOptions(skip_bad_records=True))
    assert len(data.training) == 5
    assert [bool(re.search(message, one)) for one in data.skipped] == [True]


def test_an_empty_mask_of_a_defective_image_is_refused(tmp_path):
    write_dagm(tmp_path)
    save(tmp_path / "Train/Label/0003_label.PNG", 0 * spot(3))
    with pytest.raises(DataError, match=r"line 5: .*0003_label\.PNG is empty"):
        open_folder(tmp_path, FolderOptions())


def test_images_in_no_list_are_counted(tmp_path):
    write_dagm(tmp_path)
    save(tmp_path / "Train/0099.PNG", texture(99))
    assert "1 image file(s) in no list" in open_folder(tmp_path, FolderOptions()).description
