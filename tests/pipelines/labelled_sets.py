"""Generated labelled images, written with TensorFlow's and Pillow's own writers."""

import io

import numpy as np
import tensorflow.compat.v1 as tf
from PIL import Image


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)


def ramps(height, width):
    """Red grows to the right and green downwards, so a crop tells where it was taken."""
    rows, columns = np.mgrid[:height, :width]
    planes = [255 * columns / width, 255 * rows / height, np.full_like(rows, 128)]
    return np.dstack(planes).astype(np.uint8)


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, kind, **options)
    return file.getvalue()


def turned(pixels, kind):
    """A file that is stored sideways, with an EXIF tag that turns it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(pixels), kind, exif=exif, quality=95)


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_records(path, rows, compression=""):
    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            features = tf.train.Features(feature={key: feature(row[key]) for key in row})
            writer.write(tf.train.Example(features=features).SerializeToString())
    return path


def slim_rows(images, labels):
    return [
        {"image/encoded": encode(image), "image/format": b"png", "image/class/label": int(label)}
        for image, label in zip(images, labels)
    ]


def contents(images):
    """The pixels, decoded by Pillow where they are files, and the labels."""
    records = [images.read(index) for index in range(len(images))]
    pixels = [
        np.atleast_3d(Image.open(io.BytesIO(one.image)))
        if isinstance(one.image, bytes)
        else one.image
        for one in records
    ]
    return np.stack(pixels), np.array([one.label for one in records])


def examples(source):
    return [source.load(index, seed=index) for index in range(len(source))]
