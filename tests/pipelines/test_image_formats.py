import gzip
import os
import pickle
import shutil
import struct

import numpy as np
import pytest

from gradwire.errors import DataError
from gradwire.pipelines.classification.arrays import ArrayImages
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.io.class_names import read_class_names
from tests.pipelines.labelled_sets import (
    contents,
    encode,
    noise,
    slim_rows,
    write_files,
    write_records,
)

pytestmark = pytest.mark.usefixtures("private_home")

IMAGES, LABELS = noise(10, 32, 32, 3), np.arange(10) % 3
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)
PNG = encode(IMAGES[0])


def assert_splits(found, images=IMAGES):
    np.testing.assert_equal(contents(found.training), (images[:7], LABELS[:7]))
    np.testing.assert_equal(contents(found.held_out), (images[7:], LABELS[7:]))


def places(images):
    return [os.path.basename(images.read(index).place) for index in range(len(images))]


def test_class_folders_share_their_numbers_between_splits(tmp_path):
    names = ["Train/dog/10.PNG", "Train/dog/9.jpg", "Train/cat/bare", "VALID/dog/1.png"]
    strays = {"Train/.DS_Store": b"x", "Train/cat/notes.txt": b"x", "Train/loose.png": PNG}
    found = open_images(write_files(tmp_path, {**dict.fromkeys(names, PNG), **strays}))
    assert found.class_names == ["cat", "dog"]
    assert places(found.training) == ["bare", "9.jpg", "10.PNG"]
    assert contents(found.held_out)[1].tolist() == [1]
    assert "1 image(s) outside the class folders" in found.description


def test_the_held_out_share_and_the_fingerprint_survive_a_move(tmp_path):
    files = {f"{name}/{name}{n}.png": PNG for name in ("bus", "train") for n in range(10)}
    first = open_images(write_files(tmp_path / "one", files))
    moved = open_images(shutil.copytree(tmp_path / "one", tmp_path / "two"))
    assert contents(first.held_out)[1].tolist() == [0, 0, 1, 1]
    assert len({*places(first.training), *places(first.held_out)}) == 20
    assert (places(moved.held_out), moved.fingerprint) == (
        places(first.held_out),
        first.fingerprint,
    )
    (tmp_path / "two/bus/bus3.png").write_bytes(encode(IMAGES[1]))
    assert open_images(tmp_path / "two").fingerprint != first.fingerprint


@pytest.mark.parametrize(
    "files, complaint",
    [
        ({"train/a/1.png": PNG, "val/b/1.png": PNG}, "no class 'b'"),
        ({"train/a/1.png": PNG, "val/1.png": PNG, "val/2.png": b""}, None),
        ({"1.png": PNG}, "holds no labelled images"),
    ],
)
def test_folders_without_labels(tmp_path, files, complaint):
    write_files(tmp_path, files)
    if complaint is None:
        assert "2 image(s) outside" in open_images(tmp_path).description
    else:
        with pytest.raises(DataError, match=complaint):
            open_images(tmp_path)


def binary_batch(rows):
    return np.column_stack([LABELS[rows].astype(np.uint8), PLANES[rows]]).tobytes()


def test_binary_cifar(tmp_path):
    batches = {"data_batch_1": np.s_[:4], "data_batch_2": np.s_[4:7], "test_batch": np.s_[7:]}
    files = {f"cifar/{name}.bin": binary_batch(rows) for name, rows in batches.items()}
    found = open_images(
        write_files(tmp_path, {**files, "cifar/batches.meta.txt": b"a\r\nb\r\n\r\n"})
    )
    assert_splits(found)
    assert found.class_names[:3] == ["a", "b", "2"]


def test_a_cut_cifar_batch_is_an_error_or_is_counted(tmp_path):
    write_files(tmp_path, {"data_batch_1.bin": binary_batch(np.s_[:])[:-5]})
    with pytest.raises(DataError, match=r"data_batch_1.bin, record 9: the file is cut short"):
        open_images(tmp_path)
    found = open_images(tmp_path, skip_bad_records=True)
    assert (len(found.training) + len(found.held_out), len(found.skipped)) == (9, 1)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_pickled_cifar(tmp_path, protocol):
    stored = {
        "data_batch_1": {b"data": PLANES[:7], b"labels": LABELS[:7].tolist()},
        "test_batch": {"data": np.asfortranarray(PLANES[7:]), "labels": list(LABELS[7:])},
        "batches.meta": {b"label_names": [b"plane", b"car"]},
    }
    write_files(tmp_path, {name: pickle.dumps(stored[name], protocol) for name in stored})
    found = open_images(tmp_path)
    assert_splits(found)
    assert found.class_names[:2] == ["plane", "car"]


def test_a_pickle_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_files(tmp_path, {"data_batch_1": pickle.dumps({"data": MakesFolder()})})
    with pytest.raises(DataError, match="data_batch_1.*mkdir, which is refused"):
        open_images(tmp_path)
    assert not (tmp_path / "made").exists()


def idx(array):
    header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


IDX_FILES = {
    "train-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES[:7, ..., 0])),
    "train-labels-idx1-ubyte": idx(LABELS[:7]),
    "t10k-images.idx3-ubyte": idx(IMAGES[7:, ..., 0]),
    "t10k-labels-idx1-ubyte.gz": gzip.compress(idx(LABELS[7:])),
}


def test_idx_files_are_unpacked_once(tmp_path, private_home):
    def copies():
        return {path: path.stat().st_ino for path in private_home.glob("unpacked/*")}

    assert_splits(open_images(write_files(tmp_path, IDX_FILES)), IMAGES[..., :1])
    first = copies()
    open_images(tmp_path)
    assert first and copies() == first


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    write_files(tmp_path, {**IDX_FILES, "home": b"a file"})
    monkeypatch.setenv("GRADWIRE_HOME", str(tmp_path / "home"))
    assert_splits(open_images(tmp_path), IMAGES[..., :1])


@pytest.mark.parametrize("name", IDX_FILES)
def test_a_cut_idx_file_is_named(tmp_path, name):
    with pytest.raises(DataError, match=name):
        open_images(write_files(tmp_path, {**IDX_FILES, name: IDX_FILES[name][:-2]}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "trainImages trainLabels val_images val_labels"]
)
def test_npz(tmp_path, save, names):
    arrays = (
        IMAGES[:7],
        LABELS[:7, None],
        np.asfortranarray(IMAGES[7:] / 255),
        np.eye(3)[LABELS[7:]],
    )
    save(tmp_path / "set.npz", **dict(zip(names.split(), arrays)))
    assert_splits(open_images(tmp_path / "set.npz"))


@pytest.mark.parametrize(
    "arrays, complaint",
    [
        ({"X": IMAGES, "y": LABELS.astype(object)}, "y: must be an array of numbers"),
        ({"X": IMAGES, "y": LABELS[1:]}, "10 images but 9 labels"),
        ({"X": IMAGES, "y": LABELS - 1}, "record 0: the label -1"),
        ({"X": IMAGES.transpose(0, 3, 1, 2), "y": LABELS}, r"shape \[3, 32, 32\]"),
        ({"weights": IMAGES}, "Its arrays are: weights"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, complaint):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DataError, match=complaint):
        open_images(tmp_path)


def test_a_flipped_byte_in_an_npz_is_noticed(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=LABELS)
    content = bytearray((tmp_path / "set.npz").read_bytes())
    content[9000] ^= 1
    with pytest.raises(DataError, match="set.npz.*CRC"):
        open_images(write_files(tmp_path, {"set.npz": content}))


FLOATS = IMAGES.astype(np.float32)


@pytest.mark.parametrize(
    "stored, delivered",
    [
        (FLOATS / 255, IMAGES),
        (FLOATS * np.float32(1 / 255), IMAGES),
        (FLOATS, IMAGES),
        (IMAGES.astype(np.int64), IMAGES),
        (FLOATS / 256, FLOATS / 256),
        (FLOATS - 1, FLOATS - 1),
    ],
)
def test_arrays_become_bytes_only_where_nothing_is_lost(stored, delivered):
    images = ArrayImages(stored, LABELS)
    pixels, _ = contents(images)
    assert images.dtype == pixels.dtype == delivered.dtype
    np.testing.assert_array_equal(pixels, delivered)


@pytest.mark.parametrize(
    "content",
    [
        "0:cat\n1:café, au lait\n".encode("cp1252"),
        "id;name\r\n\r\n1;café, au lait\r\n0;cat".encode("utf-16"),
        "cat\ncafé, au lait\n\n".encode("utf-8-sig"),
    ],
)
def test_class_names_as_people_save_them(tmp_path, content):
    write_files(tmp_path, {"labels.txt": content})
    assert read_class_names(tmp_path / "labels.txt") == {0: "cat", 1: "café, au lait"}


@pytest.mark.parametrize(
    "lines, names",
    [
        ("portrait square 16:9", {0: "portrait", 1: "square", 2: "16:9"}),
        ("square 4:3 16:9", {0: "square", 1: "4:3", 2: "16:9"}),
        ("cat dog 1,2-diol", {0: "cat", 1: "dog", 2: "1,2-diol"}),
        ("0:4:3 1:16:9", {0: "4:3", 1: "16:9"}),
        ("id,name 1,cat 2,dog", {1: "cat", 2: "dog"}),
        ('3:cat 5:12"', {3: "cat", 5: '12"'}),
        ("id,name 0.0,cat 1.0,dog", {0: "cat", 1: "dog"}),
        ("name;id dog;1 cat;0", {0: "cat", 1: "dog"}),
        ("id,name,state 0,cat,ok 1,dog,ok", {0: "cat", 1: "dog"}),
        ("0:a,1 1:b,0", {0: "a,1", 1: "b,0"}),
        ("4:3 16:9", None),
        ("square 4:3-tv 16:9-tv", None),
    ],
)
def test_names_that_look_numbered(tmp_path, lines, names):
    path = write_files(tmp_path, {"labels.txt": lines.replace(" ", "\n").encode()}) / "labels.txt"
    if names:
        assert read_class_names(path) == names
    else:
        with pytest.raises(DataError, match="may be a name, or a class's number"):
            read_class_names(path)


@pytest.mark.parametrize("kind", ["cifar", "idx", "npz", "records", "folders"])
def test_the_fingerprint_covers_every_image(tmp_path, private_home, kind):
    def fingerprint(name, images):
        folder, labels = tmp_path / name, np.arange(len(images), dtype=np.uint8) % 2
        folder.mkdir(exist_ok=True)
        if kind == "cifar":
            rows = np.column_stack([labels, images.reshape(len(images), -1)])
            write_files(folder, {"data_batch_1.bin": rows.tobytes()})
        elif kind == "idx":
            write_files(folder, {"images-idx3": idx(images[..., 0]), "labels-idx1": idx(labels)})
        elif kind == "npz":
            np.savez(folder / "data.npz", x=images, y=labels)
        elif kind == "records":
            write_records(folder / "train.tfrecord", slim_rows(images, labels))
        else:  # Their size does not depend on their pixels.
            write_files(
                folder, {f"{n % 2}/{n}.bmp": encode(x, "BMP") for n, x in enumerate(images)}
            )
        return open_images(folder).fingerprint

    images = noise(200, 32, 32, 3)
    seen = [fingerprint("data", images)]
    assert fingerprint("moved", images) == seen[0]
    for index in (1, 2, 199):
        images[index] = 0
        seen.append(fingerprint("data", images))
    assert len(set(seen)) == 4
