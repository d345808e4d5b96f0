"""The classifiers' networks."""

import pytest
import tensorflow.compat.v1 as tf

from gradwire.graphs import upstream
from gradwire.models.classifiers import CLASSIFIERS, inputs_of
from gradwire.models.network_options import NetworkOptions
from gradwire.models.precision import FLOAT16
from gradwire.models.randomness import RandomKey
from gradwire.models.slim_networks import SLIM_NETWORKS, slim_logits
from gradwire.models.small_networks import allcnn_logits


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


def images(side):
    return tf.placeholder(tf.float32, [None, side, side, 3])


def training(**options):
    return NetworkOptions(10, RandomKey("stream", tf.placeholder(tf.int64, [])), **options)


def test_allcnn_has_the_size_of_the_original():
    logits = allcnn_logits(images(32), training())
    assert sum(one.shape.num_elements() for one in tf.trainable_variables()) == 1_370_910
    types = [op.type for op in upstream([logits.op])]
    assert types.count("FusedBatchNormV3") == 5 and types.count("StatelessRandomUniform") == 4
    assert logits.op.inputs[0].shape.as_list() == [None, 8, 8, 10]


def test_the_table_of_inputs_agrees_with_tf_slim():
    assert set(CLASSIFIERS) == {"allcnn", "mnist", *SLIM_NETWORKS}
    for name, network in SLIM_NETWORKS.items():
        build = getattr(network.build, "func", network.build)
        unstated = 231 if name == "overfeat" else 224
        assert inputs_of(name).image_size == getattr(build, "default_image_size", unstated)


@pytest.mark.parametrize(
    "name", ["inception_v1", "inception_v3", "vgg_a", "alexnet_v2", "overfeat"]
)
def test_a_slim_network_builds_at_its_smallest_size_without_stateful_dropout(name):
    logits = slim_logits(name, images(CLASSIFIERS[name].smallest_size), training())
    types = {op.type for op in upstream([logits.op])}
    assert logits.shape.as_list() == [None, 10]
    assert "StatelessRandomUniform" in types and "RandomUniform" not in types


@pytest.mark.parametrize("name", ["vgg_a", "alexnet_v2", "overfeat"])
def test_one_pixel_less_is_too_small(name):
    with pytest.raises(ValueError, match="Negative dimension"):
        slim_logits(name, images(CLASSIFIERS[name].smallest_size - 1), NetworkOptions(10))


def test_a_slim_network_in_float16_keeps_float32_variables_and_takes_the_momentum():
    slim_logits("resnet_v2_50", images(32), training(precision=FLOAT16, batch_norm_momentum=0.75))
    ops = tf.get_default_graph().get_operations()
    assert {op.get_attr("T") for op in ops if op.type == "Conv2D"} == {tf.float16}
    assert {variable.dtype for variable in tf.global_variables()} == {tf.float32}
    shares = [op.outputs[0] for op in ops if op.name.endswith("AssignMovingAvg/sub")]
    with tf.Session() as session:
        assert session.run(shares) == [0.25] * 49
