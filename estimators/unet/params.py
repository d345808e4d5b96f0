"""The U-Net job's presets, and the values that each of its parameters may take."""

from typing import Any, Dict, Mapping

from gradwire.errors import UsageError
from gradwire.estimators.params import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Range,
    require_ranges,
    whole,
)
from gradwire.estimators.unet.tiles import MARGIN
from gradwire.models.activations import ACTIVATIONS
from gradwire.models.choices import require_choice
from gradwire.models.image_layers import DATA_FORMATS
from gradwire.models.normalization import NORMALIZATIONS
from gradwire.models.precision import PRECISIONS
from gradwire.models.segmentation_losses import LOSSES
from gradwire.models.unet import SIZE_MULTIPLE, VARIANTS
from gradwire.models.weights import INITIALIZERS
from gradwire.pipelines.segmentation.crops import AUGMENTATIONS
from gradwire.pipelines.segmentation.mask_rules import AUTO, check_setting

REFERENCE: Dict[str, Any] = {
    "steps": 2500,
    "batch_size": 16,
    "unet_variant": "tinyUNet",
    "activation_fn": "relu",
    "weight_init_method": "he_uniform",
    "compute_format": "NHWC",
    "loss_fn_name": "adaptive_loss",
    "learning_rate": 1e-4,
    "learning_rate_decay_factor": 0.8,
    "learning_rate_decay_steps": 500,
    "learning_rate_minimum": 0.0,
    "rmsprop_decay": 0.9,
    "rmsprop_momentum": 0.8,
    "weight_decay": 1e-5,
    "apply_manual_loss_scaling": False,
    "debug_verbosity": 0,
    "input_channels": 1,
    "input_normalization": "zero_centered",
    "crop_size": 512,
    "crops_per_image": 1,
    "defect_crop_share": 1.0,
    "augmentation": "reference",
    "held_out_share": 0.2,
    "held_out_split": "val",
    "missing_mask": "fail",
    "mask_rule": AUTO,
    "tile_size": 768,
}

DEFAULT: Dict[str, Any] = {
    **REFERENCE,
    "steps": 700,
    "batch_size": 2,
    "loss_fn_name": "dice_and_entropy",
    "learning_rate": 6e-4,
    "rmsprop_momentum": 0.0,  # On top of the delay of error feedback, momentum overshoots.
    "learning_rate_decay_steps": 100,
    "learning_rate_minimum": 3e-5,
    "input_normalization": "local_contrast",
    "crop_size": 64,
    "crops_per_image": 16,
    "defect_crop_share": 0.75,
    "augmentation": "flips",
}

_CHOICES = {
    "unet_variant": tuple(VARIANTS),
    "activation_fn": tuple(ACTIVATIONS),
    "weight_init_method": tuple(INITIALIZERS),
    "compute_format": DATA_FORMATS,
    "loss_fn_name": tuple(LOSSES),
    "apply_manual_loss_scaling": (False, True),
    "debug_verbosity": (0, 1, 2),
    "input_channels": (1, 3),
    "input_normalization": tuple(NORMALIZATIONS),
    "augmentation": AUGMENTATIONS,
    "held_out_split": ("val", "test"),
    "missing_mask": ("fail", "clean"),
}


_RANGES = {
    "steps": whole(0, 10**9),
    "batch_size": whole(1, 4096),
    "learning_rate": POSITIVE,
    "learning_rate_decay_factor": SHARE,
    "learning_rate_decay_steps": whole(1, 10**9),
    "learning_rate_minimum": NOT_NEGATIVE,
    "rmsprop_decay": Range("above 0 and below 1", lambda value: 0 < value < 1),
    "rmsprop_momentum": BELOW_ONE,
    "weight_decay": NOT_NEGATIVE,
    "crop_size": whole(SIZE_MULTIPLE, 2048, SIZE_MULTIPLE),
    "crops_per_image": whole(1, 4096),
    "defect_crop_share": Range("from 0 to 1", lambda value: 0 <= value <= 1),
    "held_out_share": SHARE,
    "tile_size": whole(2 * MARGIN + 2 * SIZE_MULTIPLE, 4096, SIZE_MULTIPLE),
}


def check_settings(params: Mapping[str, Any]) -> None:
    """Refuses a missing or impossible value, quoting it and what is allowed."""
    missing = [key for key in REFERENCE if key not in params and key != "mask_rule"]
    if missing:
        raise UsageError(f"The U-Net job needs the parameters {', '.join(missing)}.")
    require_choice("precision", params.get("precision", "fp32"), PRECISIONS)
    for key, choices in _CHOICES.items():
        require_choice(key, params[key], choices)
    require_ranges(params, _RANGES)
    check_setting(params.get("mask_rule", AUTO))
