"""Times the convolutions of well-known networks: the default choice of kernel beside the stock."""

import csv
import time
import timeit
from pathlib import Path
from typing import Iterator, List, NamedTuple, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.harness import print_table
from gradwire.cc_ops.kernel_choice import ONEDNN, STOCK, describe_kernels, use_kernels
from gradwire.models.classifiers import inputs_of
from gradwire.models.slim_networks import SLIM_NETWORKS

_KERAS = ["DenseNet121", "InceptionResNetV2", "InceptionV3", "MobileNet", "MobileNetV2"]
_KERAS += ["NASNetMobile", "ResNet50", "ResNet50V2", "VGG16", "Xception"]
_SLIM = ["alexnet_v2", "inception_v1", "inception_v2", "overfeat", "resnet_v1_50"]
_IMAGES = 2
_FEWEST_TURNS, _FEWEST_SECONDS = 5, 0.15


class Layer(NamedTuple):
    """NHWC images, an HWIO filter, and the strides along rows and columns."""

    images: Tuple[int, ...]
    filter: Tuple[int, ...]
    strides: Tuple[int, ...]
    padding: str


def image_layers(name: str) -> Iterator[Layer]:
    with tf.Graph().as_default() as graph:
        if name in _KERAS:
            getattr(tf.keras.applications, name)(weights=None)
        else:
            side = inputs_of(name).image_size
            SLIM_NETWORKS[name].build(tf.zeros([1, side, side, 3]), 1000)
    for op in graph.get_operations():
        if op.type == "Conv2D":
            images, kernel = (tuple(each.shape.as_list()) for each in op.inputs)
            strides = tuple(op.get_attr("strides")[1:3])
            yield Layer((_IMAGES, *images[1:]), kernel, strides, op.get_attr("padding").decode())


def text_and_sound_layers() -> Iterator[Tuple[Layer, str]]:
    table = Path(__file__).with_name("text_and_sound.csv").read_text().splitlines()
    for name, *sizes, padding in csv.reader(table[1:]):
        batch, rows, columns, inputs, height, width, outputs, *strides = map(int, sizes)
        kernel = height, width, inputs, outputs
        yield Layer((batch, rows, columns, inputs), kernel, tuple(strides), padding), name


def share_of_stock(layer: Layer) -> float:
    """Of CPU time on one thread, for the output and both gradients. The median turn counts."""
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    # One session, since where a session's tensors lie in memory changes its times by a tenth.
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        results = _results_of(layer)
        session.run(tf.global_variables_initializer())
        stock, ours = _ready(session, STOCK, results), _ready(session, ONEDNN, results)
        shares: List[float] = []
        end = time.process_time() + _FEWEST_SECONDS
        while len(shares) < _FEWEST_TURNS or time.process_time() < end:
            shares.append(ours.timeit(1) / stock.timeit(1))
    return float(np.median(shares))


def _results_of(layer: Layer) -> List[tf.Tensor]:
    images, kernel = (tf.Variable(tf.fill(shape, 0.5)) for shape in (layer.images, layer.filter))
    convolved = tf.nn.conv2d(images, kernel, [1, *layer.strides, 1], layer.padding)
    output = tf.nn.relu(tf.nn.bias_add(convolved, tf.Variable(tf.ones(layer.filter[-1]))))
    gradients = tf.gradients(convolved, [images, kernel], tf.Variable(tf.fill(output.shape, 0.5)))
    return [output, *gradients]


def _ready(session: tf.Session, kernels: str, results: List[tf.Tensor]) -> timeit.Timer:
    """A session chooses the kernels when it first runs a set of ops, so each choice gets a set."""
    use_kernels(kernels)
    run = session.make_callable([tf.identity(each).op for each in results])
    run()
    return timeit.Timer(run, timer=time.process_time)


def main() -> None:
    networks = {layer: name for name in _KERAS + _SLIM for layer in image_layers(name)}
    networks.update(text_and_sound_layers())
    shares = {layer: share_of_stock(layer) for layer in networks}
    slowest = sorted(shares, key=shares.__getitem__, reverse=True)[:10]
    print_table(
        f"The slowest of {len(shares)} layers beside the stock kernels. {describe_kernels()}",
        ["network", *Layer._fields, "of stock"],
        [[networks[layer], *map(str, layer), f"{shares[layer]:.2f}x"] for layer in slowest],
    )
    least, median, most = np.percentile(list(shares.values()), [0, 50, 100])
    print(f"All take from {least:.2f}x to {most:.2f}x, and {median:.2f}x at the median.")
