"""tf-slim's networks by name, with mixed precision and repeatable dropout.

Variables keep tf-slim's names. `gradwire.models.classifiers` lists each network's input.
"""

import functools
from typing import Any, Callable, Dict, NamedTuple

import tensorflow.compat.v1 as tf
import tf_slim as slim
from tf_slim.nets import alexnet, inception, overfeat, resnet_utils, resnet_v1, resnet_v2, vgg

from gradwire.models.classifiers import RESNETS
from gradwire.models.network_options import NetworkOptions
from gradwire.models.precision import Precision
from gradwire.models.randomness import keyed_randomness


class SlimNetwork(NamedTuple):
    build: Callable[..., Any]
    arg_scope: Callable[..., Dict[str, Dict[str, Any]]]
    has_dropout: bool = True


def _unsqueezed(
    build: Callable[..., Any], arg_scope: Callable[..., Any], **more: Any
) -> SlimNetwork:
    """Squeezing would refuse images that are larger than the default."""
    return SlimNetwork(functools.partial(build, spatial_squeeze=False, **more), arg_scope)


SLIM_NETWORKS: Dict[str, SlimNetwork] = {
    "inception_v1": _unsqueezed(inception.inception_v1, inception.inception_v1_arg_scope),
    "inception_v2": _unsqueezed(inception.inception_v2, inception.inception_v2_arg_scope),
    "inception_v3": _unsqueezed(
        inception.inception_v3, inception.inception_v3_arg_scope, create_aux_logits=False
    ),
    **{
        name: SlimNetwork(
            getattr(resnet_v1 if "_v1_" in name else resnet_v2, name),
            resnet_utils.resnet_arg_scope,
            has_dropout=False,
        )
        for name in RESNETS
    },
    "vgg_a": _unsqueezed(vgg.vgg_a, vgg.vgg_arg_scope),
    "vgg_16": _unsqueezed(vgg.vgg_16, vgg.vgg_arg_scope),
    "vgg_19": _unsqueezed(vgg.vgg_19, vgg.vgg_arg_scope),
    "alexnet_v2": _unsqueezed(alexnet.alexnet_v2, alexnet.alexnet_v2_arg_scope),
    "overfeat": _unsqueezed(overfeat.overfeat, overfeat.overfeat_arg_scope),
}


def slim_logits(name: str, images: tf.Tensor, options: NetworkOptions) -> tf.Tensor:
    """From NHWC images to float32 logits. It adds no regularisation loss."""
    network, precision = SLIM_NETWORKS[name], options.precision
    arguments = {"dropout_keep_prob": 1 - options.dropout_rate} if network.has_dropout else {}
    defaults = _layer_defaults(network, options)
    variables = tf.variable_scope(
        tf.get_variable_scope(),
        custom_getter=functools.partial(_from_master_weights, precision),
        use_resource=True,
        auxiliary_name_scope=False,
    )
    with variables, keyed_randomness(options.key), slim.arg_scope(defaults):
        logits, _ = network.build(
            precision.cast(images), options.num_classes, options.training, **arguments
        )
    return tf.reduce_mean(tf.cast(precision.cast(logits), tf.float32), [1, 2])


def _layer_defaults(network: SlimNetwork, options: NetworkOptions) -> Dict[str, Dict[str, Any]]:
    """The network's arg_scope, with rounding and a momentum, which not all of them take."""

    def rounded_relu(features: tf.Tensor) -> tf.Tensor:
        return options.precision.cast(tf.nn.relu(features))

    with slim.arg_scope(network.arg_scope(weight_decay=0.0)), slim.arg_scope(
        [slim.conv2d], activation_fn=rounded_relu
    ) as scope:
        defaults: Dict[str, Dict[str, Any]] = scope
    for of_layer in defaults.values():
        for arguments in (of_layer, of_layer.get("normalizer_params") or {}):
            if "decay" in arguments:
                arguments["decay"] = options.batch_norm_momentum
    return defaults


def _from_master_weights(
    precision: Precision, getter: Callable[..., tf.Variable], name: str, **arguments: Any
) -> Any:
    """Batch normalisation computes in float32 at any precision, so its variables stay whole."""
    variable = getter(name, **{**arguments, "dtype": tf.float32})
    is_rounded = precision.storage != tf.float32 and name.endswith(("weights", "biases"))
    return precision.cast(variable) if is_rounded else variable
