"""The industrial U-Net as an Estimator model function."""

import dataclasses
from typing import Any, Mapping, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.errors import UsageError
from gradwire.estimators.unet import monitoring
from gradwire.models import resnet_unet
from gradwire.models.image_layers import (
    ACTIVATIONS,
    DATA_FORMATS,
    ImageLayers,
    convert_format,
    mirror_to_multiple,
)
from gradwire.models.precision import FLOAT32, Precision, precision_named
from gradwire.models.segmentation_losses import LOSSES, class_entropy
from gradwire.models.unet import SIZE_MULTIPLE, VARIANTS, unet_logits
from gradwire.models.weights import INITIALIZERS
from gradwire.pipelines.segmentation.samples import IGNORE
from gradwire.training.train_op import train_step

ALL_VARIANTS = (*VARIANTS, *resnet_unet.VARIANTS)
OPTIMIZERS = ("rmsprop", "adam")

_CLASS_WEIGHT = 0.5
_IGNORED_LOGIT = -30.0
_WARM_SHARE, _DECAY_POWER = 0.05, 0.9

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


@dataclasses.dataclass(eq=False)
class UNet_v1:
    """A model function for TRAIN, EVAL and PREDICT: `tf.estimator.Estimator(UNet_v1(...), ...)`.

    Images and masks are float tensors in `input_format`, of any height and width, and outputs have
    the same format and size. docs/unet.md lists the parameters and the named tensors.
    """

    model_name: str = "UNet_v1"
    compute_format: str = "NHWC"
    input_format: str = "NHWC"
    n_output_channels: int = 1
    unet_variant: str = "tinyUNet"
    activation_fn: str = "relu"
    weight_init_method: str = "he_normal"
    n_classes: int = 1

    def __post_init__(self) -> None:
        require_choice("compute_format", self.compute_format, DATA_FORMATS)
        require_choice("input_format", self.input_format, DATA_FORMATS)
        require_choice("unet_variant", self.unet_variant, ALL_VARIANTS)
        require_choice("activation_fn", self.activation_fn, ACTIVATIONS)
        require_choice("weight_init_method", self.weight_init_method, INITIALIZERS)
        channels, classes = self.n_output_channels, self.n_classes
        if channels < 1:
            raise UsageError(f"n_output_channels must be at least 1, got {channels!r}.")
        if classes < 1 or (classes > 1 and channels > 1):
            raise UsageError(f"n_classes={classes!r} must be 1, or more with one output channel.")

    def build_model(
        self,
        inputs: tf.Tensor,
        training: bool = True,
        reuse: bool = False,
        debug_verbosity: int = 0,
        precision: str = "fp32",
    ) -> Tuple[tf.Tensor, tf.Tensor]:
        """Builds the network alone, and returns float32 (probabilities, logits).

        `training` matters only to the ResNets, which have batch normalisation. With several
        classes, the logits of each follow that of any defect.
        """
        images = self._channels_last(inputs, "images")
        logits = self._logits(
            images, self.compute_format, precision_named(precision), training, reuse
        )
        monitoring.log_variables(self._variables(), debug_verbosity)
        logits = convert_format(logits, "NHWC", self.input_format)
        return tf.sigmoid(logits), logits

    def __call__(
        self, features: Any, labels: Optional[tf.Tensor], mode: str, params: Mapping[str, Any]
    ) -> tf.estimator.EstimatorSpec:
        """`features` is (images, masks), (images, masks, classes), or the images alone to predict.

        `labels` flags defects.
        """
        require_choice("mode", mode, _REQUIRED_PARAMS)
        missing = [key for key in _REQUIRED_PARAMS[mode] if key not in (params or {})]
        if missing:
            raise UsageError(f"UNet_v1 needs params {', '.join(missing)} in {mode} mode.")
        is_pair = isinstance(features, (tuple, list)) and len(features) in (2, 3)
        if mode != _Modes.PREDICT and not is_pair:
            raise UsageError(f"In {mode} mode, features must be (images, masks); got {features}.")
        images = self._channels_last(features[0] if is_pair else features, "images")

        if mode == _Modes.PREDICT:
            # Plain float32 in NHWC, so that an export runs well on any host.
            logits = self._logits(images, "NHWC", FLOAT32, training=False)
        else:
            precision = precision_named(params.get("precision") or "fp32")
            logits = self._logits(images, self.compute_format, precision, mode == _Modes.TRAIN)
        class_logits = logits[..., 1:] if self.n_classes > 1 else None
        logits = logits if class_logits is None else logits[..., :1]
        classes = None
        if mode != _Modes.PREDICT and len(features) == 3:
            classes = convert_format(tf.cast(features[2], tf.int32), self.input_format, "NHWC")
            # A sure and right "background" adds nothing to any loss, and has no gradient.
            logits = tf.where_v2(tf.equal(classes, IGNORE), _IGNORED_LOGIT, logits)
        probabilities = tf.sigmoid(logits)
        monitoring.log_variables(self._variables(), params["debug_verbosity"])
        monitoring.name_outputs(images, probabilities, self._variables())
        if mode == _Modes.PREDICT:
            outputs = convert_format(probabilities, "NHWC", self.input_format)
            # The reference's users read probabilities from "logits".
            predictions = {"logits": outputs, "probabilities": outputs}
            if class_logits is not None:
                predictions["classes"] = tf.argmax(class_logits, -1, output_type=tf.int32) + 1
            return tf.estimator.EstimatorSpec(mode, predictions)

        masks = self._channels_last(features[1], "masks")
        if not masks.shape.is_compatible_with(logits.shape):
            raise UsageError(f"The masks are {masks.shape}, but the outputs {logits.shape} (NHWC).")
        if classes is not None:
            masks *= tf.cast(tf.not_equal(classes, IGNORE), tf.float32)
        elif class_logits is not None:
            raise UsageError("With several classes, features must be (images, masks, classes).")
        scores = monitoring.BatchScores(probabilities, masks, labels)
        monitoring.summarize_images(images, masks, probabilities)
        require_choice("loss_fn_name", params["loss_fn_name"], LOSSES)
        error = LOSSES[params["loss_fn_name"]](logits, masks)
        if class_logits is not None:
            error += _CLASS_WEIGHT * class_entropy(class_logits, classes)
        loss = self._loss(error, params, regularize=mode == _Modes.TRAIN)
        if mode == _Modes.EVAL:
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores.metric_ops())

        if params["apply_manual_loss_scaling"] and params.get("loss_scale") is None:
            params = {**params, "loss_scale": "dynamic"}
        max_norm = params.get("max_gradient_norm") or None
        step = train_step(_optimizer(params), loss, params, max_own_norm=max_norm)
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
        self,
        images: tf.Tensor,
        data_format: str,
        precision: Precision,
        training: bool,
        reuse: bool = False,
    ) -> tf.Tensor:
        """From NHWC images to NHWC logits, computed in `data_format`."""
        layers = ImageLayers(
            data_format,
            ACTIVATIONS[self.activation_fn],
            INITIALIZERS[self.weight_init_method],
            precision,
        )
        is_resnet = self.unet_variant in resnet_unet.VARIANTS
        step = tf.train.get_or_create_global_step() if training and is_resnet else None
        with tf.variable_scope(self.model_name, reuse=reuse):
            padded = mirror_to_multiple(images, SIZE_MULTIPLE)
            channels = self.n_output_channels + (self.n_classes if self.n_classes > 1 else 0)
            if is_resnet:
                steps = None if step is None else tf.cast(step, tf.float32)
                # Every gradient then waits for the step to be read, and so does its increment.
                with tf.control_dependencies([steps] if training else []):
                    inputs = tf.identity(precision.cast(padded))
                encoder = resnet_unet.VARIANTS[self.unet_variant]
                logits = resnet_unet.ResNetUNet(encoder, steps, precision).logits(inputs, channels)
            else:
                inputs = precision.cast(convert_format(padded, "NHWC", data_format))
                logits = unet_logits(inputs, layers, VARIANTS[self.unet_variant], channels)
                logits = convert_format(logits, data_format, "NHWC")
            logits = tf.cast(logits, tf.float32)
            if padded is not images:
                logits = logits[:, : tf.shape(images)[1], : tf.shape(images)[2]]
            logits.set_shape(images.shape[:3].concatenate([channels]))
        return logits

    def _variables(self) -> Tuple[tf.Variable, ...]:
        with tf.variable_scope(self.model_name, auxiliary_name_scope=False) as scope:
            prefix = f"{scope.name}/"
        return tuple(one for one in tf.trainable_variables() if one.name.startswith(prefix))

    def _loss(
        self, reconstruction: tf.Tensor, params: Mapping[str, Any], regularize: bool
    ) -> tf.Tensor:
        with tf.name_scope("losses"):
            total = monitoring.name_scalar("reconstruction_loss", reconstruction)
            penalty = tf.zeros([])
            if regularize and params["weight_decay"]:
                norms = [tf.nn.l2_loss(variable) for variable in self._variables()]
                penalty = params["weight_decay"] * tf.add_n(norms)
            total += monitoring.name_scalar("l2_loss", penalty)
            return monitoring.name_scalar("total_loss", total)


def _optimizer(params: Mapping[str, Any]) -> tf.train.Optimizer:
    """RMSProp's rate is a staircase. Adam's warms up, and then falls to nothing, as in nnU-Net."""
    global_step, name = tf.train.get_or_create_global_step(), params.get("optimizer", OPTIMIZERS[0])
    require_choice("optimizer", name, OPTIMIZERS)
    peak, length = float(params["learning_rate"]), params["learning_rate_decay_steps"]
    with tf.name_scope("optimizers"):
        step = tf.identity(global_step, name="global_step_ref")
        if name == "adam":
            done = tf.minimum(tf.cast(step + 1, tf.float32) / (length + 1), 1)
            rate = peak * tf.minimum(done / _WARM_SHARE, (1 - done) ** _DECAY_POWER)
        else:
            factor = params["learning_rate_decay_factor"]
            rate = tf.train.exponential_decay(peak, step, length, factor, staircase=True)
        rate = tf.maximum(rate, params.get("learning_rate_minimum", 0.0))
        rate = monitoring.name_scalar("learning_rate", rate)
    if name == "adam":
        return tf.train.AdamOptimizer(rate, beta2=0.99)
    return tf.train.RMSPropOptimizer(
        rate, params["rmsprop_decay"], params["rmsprop_momentum"], centered=True
    )
