"""The industrial U-Net as an Estimator model function."""

from typing import Any, Mapping, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.estimators.train_op import train_step
from gradwire.estimators.unet import monitoring
from gradwire.models.activations import ACTIVATIONS
from gradwire.models.choices import require_choice
from gradwire.models.image_layers import (
    DATA_FORMATS,
    ImageLayers,
    convert_format,
    mirror_to_multiple,
)
from gradwire.models.precision import FLOAT32, Precision, precision_named
from gradwire.models.segmentation_losses import LOSSES
from gradwire.models.unet import SIZE_MULTIPLE, VARIANTS, unet_logits
from gradwire.models.weights import INITIALIZERS

_Modes = tf.estimator.ModeKeys
_EVAL_PARAMS = ("debug_verbosity", "loss_fn_name")
_REQUIRED_PARAMS = {
    _Modes.PREDICT: ("debug_verbosity",),
    _Modes.EVAL: _EVAL_PARAMS,
    _Modes.TRAIN: (
        *_EVAL_PARAMS,
        "apply_manual_loss_scaling",
        "learning_rate",
        "learning_rate_decay_factor",
        "learning_rate_decay_steps",
        "rmsprop_decay",
        "rmsprop_momentum",
        "weight_decay",
    ),
}


class UNet_v1:
    """A model function for TRAIN, EVAL and PREDICT: `tf.estimator.Estimator(UNet_v1(...), ...)`.

    Images and masks are float tensors in `input_format`, of any height and width, and outputs have
    the same format and size. docs/unet.md lists the parameters and the named tensors.
    """

    def __init__(
        self,
        model_name: str = "UNet_v1",
        compute_format: str = "NHWC",
        input_format: str = "NHWC",
        n_output_channels: int = 1,
        unet_variant: str = "tinyUNet",
        activation_fn: str = "relu",
        weight_init_method: str = "he_normal",
    ) -> None:
        require_choice("compute_format", compute_format, DATA_FORMATS)
        require_choice("input_format", input_format, DATA_FORMATS)
        require_choice("unet_variant", unet_variant, VARIANTS)
        require_choice("activation_fn", activation_fn, ACTIVATIONS)
        require_choice("weight_init_method", weight_init_method, INITIALIZERS)
        if n_output_channels < 1:
            raise UsageError(f"n_output_channels must be at least 1, got {n_output_channels!r}.")
        self.model_name = model_name
        self.compute_format = compute_format
        self.input_format = input_format
        self.n_output_channels = n_output_channels
        self.unet_variant = unet_variant
        self.activation_fn = activation_fn
        self.weight_init_method = weight_init_method

    def build_model(
        self,
        inputs: tf.Tensor,
        training: bool = True,
        reuse: bool = False,
        debug_verbosity: int = 0,
        precision: str = "fp32",
    ) -> Tuple[tf.Tensor, tf.Tensor]:
        """Builds the network alone, and returns float32 (probabilities, logits).

        `training` changes nothing, since the network has neither dropout nor normalisation.
        """
        images = self._channels_last(inputs, "images")
        logits = self._logits(images, self.compute_format, precision_named(precision), reuse)
        monitoring.log_variables(self._variables(), debug_verbosity)
        logits = convert_format(logits, "NHWC", self.input_format)
        return tf.sigmoid(logits), logits

    def __call__(
        self, features: Any, labels: Optional[tf.Tensor], mode: str, params: Mapping[str, Any]
    ) -> tf.estimator.EstimatorSpec:
        """`features` is (images, masks), or the images alone to predict. `labels` flags defects."""
        require_choice("mode", mode, _REQUIRED_PARAMS)
        missing = [key for key in _REQUIRED_PARAMS[mode] if key not in (params or {})]
        if missing:
            raise UsageError(f"UNet_v1 needs params {', '.join(missing)} in {mode} mode.")
        is_pair = isinstance(features, (tuple, list)) and len(features) == 2
        if mode != _Modes.PREDICT and not is_pair:
            raise UsageError(f"In {mode} mode, features must be (images, masks); got {features}.")
        images = self._channels_last(features[0] if is_pair else features, "images")

        if mode == _Modes.PREDICT:
            # Plain float32 in NHWC, so that an export runs well on any host.
            logits = self._logits(images, "NHWC", FLOAT32)
        else:
            precision = precision_named(params.get("precision") or "fp32")
            logits = self._logits(images, self.compute_format, precision)
        probabilities = tf.sigmoid(logits)
        monitoring.log_variables(self._variables(), params["debug_verbosity"])
        monitoring.name_outputs(images, probabilities, self._variables())
        if mode == _Modes.PREDICT:
            outputs = convert_format(probabilities, "NHWC", self.input_format)
            # The reference's users read probabilities from "logits".
            return tf.estimator.EstimatorSpec(mode, {"logits": outputs, "probabilities": outputs})

        masks = self._channels_last(features[1], "masks")
        if not masks.shape.is_compatible_with(logits.shape):
            raise UsageError(f"The masks are {masks.shape}, but the outputs {logits.shape} (NHWC).")
        scores = monitoring.BatchScores(probabilities, masks, labels)
        monitoring.summarize_images(images, masks, probabilities)
        loss = self._loss(logits, masks, params, regularize=mode == _Modes.TRAIN)
        if mode == _Modes.EVAL:
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores.metric_ops())

        if params["apply_manual_loss_scaling"] and params.get("loss_scale") is None:
            params = {**params, "loss_scale": "dynamic"}
        step = train_step(_optimizer(params), loss, params)
        return tf.estimator.EstimatorSpec(mode, loss=step.loss, train_op=step.op)

    def _channels_last(self, tensor: tf.Tensor, role: str) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)
        channel_axis = self.input_format.index("C")
        if tensor.shape.ndims != 4 or tf.dimension_value(tensor.shape[channel_axis]) is None:
            raise UsageError(
                f"The {role} must be {self.input_format} with a known number of channels; got the "
                f"shape {tensor.shape}."
            )
        if not tensor.dtype.is_floating:
            raise UsageError(
                f"The {role} must be floats (images from -1 to 1, masks from 0 to 1); got "
                f"{tensor.dtype.name}."
            )
        return convert_format(tf.cast(tensor, tf.float32), self.input_format, "NHWC")

    def _logits(
        self, images: tf.Tensor, data_format: str, precision: Precision, reuse: bool = False
    ) -> tf.Tensor:
        """From NHWC images to NHWC logits, computed in `data_format`."""
        layers = ImageLayers(
            data_format,
            ACTIVATIONS[self.activation_fn],
            INITIALIZERS[self.weight_init_method],
            precision,
        )
        with tf.variable_scope(self.model_name, reuse=reuse):
            padded = mirror_to_multiple(images, SIZE_MULTIPLE)
            inputs = precision.cast(convert_format(padded, "NHWC", data_format))
            logits = unet_logits(
                inputs, layers, VARIANTS[self.unet_variant], self.n_output_channels
            )
            logits = tf.cast(convert_format(logits, data_format, "NHWC"), tf.float32)
            if padded is not images:
                logits = logits[:, : tf.shape(images)[1], : tf.shape(images)[2]]
            logits.set_shape(images.shape[:3].concatenate([self.n_output_channels]))
        return logits

    def _variables(self) -> Tuple[tf.Variable, ...]:
        with tf.variable_scope(self.model_name, auxiliary_name_scope=False) as scope:
            prefix = f"{scope.name}/"
        return tuple(one for one in tf.trainable_variables() if one.name.startswith(prefix))

    def _loss(
        self, logits: tf.Tensor, masks: tf.Tensor, params: Mapping[str, Any], regularize: bool
    ) -> tf.Tensor:
        require_choice("loss_fn_name", params["loss_fn_name"], LOSSES)
        with tf.name_scope("losses"):
            reconstruction = LOSSES[params["loss_fn_name"]](logits, masks)
            total = monitoring.name_scalar("reconstruction_loss", reconstruction)
            penalty = tf.zeros([])
            if regularize and params["weight_decay"]:
                norms = [tf.nn.l2_loss(variable) for variable in self._variables()]
                penalty = params["weight_decay"] * tf.add_n(norms)
            total += monitoring.name_scalar("l2_loss", penalty)
            return monitoring.name_scalar("total_loss", total)


def _optimizer(params: Mapping[str, Any]) -> tf.train.Optimizer:
    global_step = tf.train.get_or_create_global_step()
    with tf.name_scope("optimizers"):
        rate = tf.train.exponential_decay(
            float(params["learning_rate"]),
            tf.identity(global_step, name="global_step_ref"),
            params["learning_rate_decay_steps"],
            params["learning_rate_decay_factor"],
            staircase=True,
        )
        rate = tf.maximum(rate, params.get("learning_rate_minimum", 0.0))
        rate = monitoring.name_scalar("learning_rate", rate)
    return tf.train.RMSPropOptimizer(
        rate, params["rmsprop_decay"], params["rmsprop_momentum"], centered=True
    )
