"""The U-Net on raw images: their scale and tone on the way in, and a mask on the way out."""

from typing import Any, Dict

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2

from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.estimators.unet.operating_point import OperatingPoint
from gradwire.estimators.unet.tiles import TILE_SIGNATURE, grid_of
from gradwire.models.image_layers import mirror_to_multiple
from gradwire.models.normalization import moments_of, normalize
from gradwire.training.params import Params


def receiver(images: tf.Tensor, pixels: tf.Tensor) -> Any:
    """A tile comes with the moments of its whole image's `pixels`."""
    features = {"images": pixels, "moments": moments_of(pixels)}
    return tf.estimator.export.ServingInputReceiver(
        features, {"images": images}, {TILE_SIGNATURE: {**features, "images": images}}
    )


def predict(
    network: UNet_v1, features: Dict[str, tf.Tensor], params: Params, point: OperatingPoint
) -> tf.estimator.EstimatorSpec:
    images, is_shrunk = features["images"], params["shrink"] != 1
    height, width = tf.unstack(tf.shape(images)[1:3])
    pixels = tf.cast(images, tf.float32)
    if is_shrunk:
        # On a whole number of cells the ratio is exact, so tiles are resampled as the image is.
        pixels = mirror_to_multiple(pixels, grid_of(params))
        padded = tf.shape(pixels)[1:3]
        pixels = _resized(pixels, padded // grid_of(params) * 16, "bilinear")
    inputs = normalize(params["input_normalization"], pixels, features["moments"])
    logits = network.build_model(inputs, training=False)[1]

    def enlarged(plane: tf.Tensor, method: str) -> tf.Tensor:
        return _resized(plane, padded, method)[:, :height, :width] if is_shrunk else plane

    tile = {"probabilities": tf.sigmoid(enlarged(logits[..., :1], "bilinear"))}
    paint = tf.constant(255, tf.uint8)
    if network.n_classes > 1:
        likeliest = tf.argmax(logits[..., 1:], -1, output_type=tf.int32)[..., None] + 1
        paint = tile["classes"] = tf.cast(enlarged(likeliest, "nearest"), tf.uint8)
    flagged = point.flagged_in_graph(tile["probabilities"][..., 0])
    outputs = {
        **tile,
        "logits": tile["probabilities"],  # As the reference calls them.
        "mask": tf.cast(flagged[..., None], tf.uint8) * paint,
        "defective": tf.reduce_any(flagged, [1, 2]),
    }
    signatures = {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: outputs, TILE_SIGNATURE: tile}
    exported = {name: tf.estimator.export.PredictOutput(each) for name, each in signatures.items()}
    return tf.estimator.EstimatorSpec(
        tf.estimator.ModeKeys.PREDICT, outputs, export_outputs=exported
    )


def _resized(images: tf.Tensor, size: tf.Tensor, method: str) -> tf.Tensor:
    """With Pillow's filters, which the training crops have passed through."""
    return tensorflow.compat.v2.image.resize(images, size, method, antialias=method == "bilinear")
