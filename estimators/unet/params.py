"""The U-Net job's parameters and presets."""

from gradwire.errors import UsageError
from gradwire.estimators.unet import encoder
from gradwire.estimators.unet.model_fn import ALL_VARIANTS, OPTIMIZERS
from gradwire.estimators.unet.tiles import MARGIN
from gradwire.models import resnet_unet
from gradwire.models.activations import ACTIVATIONS
from gradwire.models.image_layers import DATA_FORMATS
from gradwire.models.normalization import NORMALIZATIONS, Z_SCORE
from gradwire.models.segmentation_losses import LOSSES
from gradwire.models.unet import SIZE_MULTIPLE
from gradwire.models.weights import INITIALIZERS
from gradwire.pipelines.segmentation.crops import AUGMENTATIONS
from gradwire.pipelines.segmentation.layouts import LAYOUTS
from gradwire.pipelines.segmentation.mask_rules import AUTO, check_setting
from gradwire.pipelines.segmentation.reading import CLASS_SETTINGS
from gradwire.training.params import Params, Setting

PARAMS = {
    "steps": 640,
    "batch_size": Setting(2, at_least=1, at_most=4096),
    "unet_variant": Setting("tinyUNet", one_of=ALL_VARIANTS),
    "encoder": encoder.NONE,
    "activation_fn": Setting("relu", one_of=[*ACTIVATIONS]),
    "weight_init_method": Setting("he_uniform", one_of=[*INITIALIZERS]),
    "compute_format": Setting("NHWC", one_of=DATA_FORMATS),
    "loss_fn_name": Setting("per_image", one_of=[*LOSSES]),
    "optimizer": Setting(OPTIMIZERS[0], one_of=OPTIMIZERS),
    "learning_rate": Setting(1.2e-3, above=0, resumable=True),
    "learning_rate_decay_factor": Setting(0.8, above=0, at_most=1, resumable=True),
    "learning_rate_decay_steps": Setting(100, at_least=1, at_most=10**9, resumable=True),
    "learning_rate_minimum": Setting(3e-5, at_least=0, resumable=True),
    "max_gradient_norm": Setting(0.5, at_least=0, resumable=True),
    "rmsprop_decay": Setting(0.9, above=0, below=1),
    # On top of the delay of error feedback, momentum overshoots.
    "rmsprop_momentum": Setting(0.0, at_least=0, below=1),
    "weight_decay": Setting(0.0, at_least=0),
    "apply_manual_loss_scaling": Setting(False, one_of=(False, True)),
    "debug_verbosity": Setting(0, one_of=(0, 1, 2), resumable=True),
    "input_channels": Setting(1, one_of=(1, 3), of_data=True),
    "input_normalization": Setting("local_contrast", one_of=[*NORMALIZATIONS, Z_SCORE]),
    "shrink": Setting(1.0, at_least=1, at_most=16, of_data=True),
    "crop_size": Setting(
        64, at_least=SIZE_MULTIPLE, at_most=2048, multiple_of=SIZE_MULTIPLE, of_data=True
    ),
    "crops_per_image": Setting(16, at_least=1, at_most=4096, of_data=True),
    "defect_crop_share": Setting(0.55, at_least=0, at_most=1, of_data=True),
    "defect_crop_tries": Setting(16, at_least=1, at_most=256, of_data=True),
    "augmentation": Setting("flips", one_of=AUGMENTATIONS, of_data=True),
    "jitter": Setting(0.0, at_least=0, at_most=1, of_data=True),
    "validation_share": Setting(None, at_least=0, at_most=0.5, of_data=True),
    "held_out_share": Setting(0.2, above=0, at_most=1, of_data=True),
    "held_out_split": Setting("val", one_of=("val", "test"), of_data=True),
    "missing_mask": Setting("fail", one_of=("fail", "clean"), of_data=True),
    "mask_rule": Setting(AUTO, of_data=True),
    "layout": Setting(AUTO, one_of=LAYOUTS, of_data=True),
    "boxes": Setting("fail", one_of=("fail", "fill"), of_data=True),
    "classes": Setting(CLASS_SETTINGS[0], one_of=CLASS_SETTINGS, of_data=True),
    "threshold": Setting(None, above=0, below=1, resumable=True, of_scores=True),
    "min_area": Setting(None, at_least=1, at_most=2**26, resumable=True, of_scores=True),
    "tile_size": Setting(
        768,
        at_least=2 * MARGIN + 2 * SIZE_MULTIPLE,
        at_most=4096,
        multiple_of=SIZE_MULTIPLE,
        resumable=True,
        of_data=True,
    ),
}

PRESETS = {
    "reference": {
        "steps": 2500,
        "batch_size": 16,
        "loss_fn_name": "adaptive_loss",
        "learning_rate": 1e-4,
        "learning_rate_decay_steps": 500,
        "learning_rate_minimum": 0.0,
        "max_gradient_norm": 0.0,
        "rmsprop_momentum": 0.8,
        "weight_decay": 1e-5,
        "input_normalization": "zero_centered",
        "crop_size": 512,
        "crops_per_image": 1,
        "defect_crop_share": 1.0,
        "defect_crop_tries": 1,
        "augmentation": "reference",
        "validation_share": 0.0,
    },
    # With what `auto.choose` finds in the data.
    "auto": {
        "steps": 600,
        "batch_size": 4,
        "unet_variant": resnet_unet.PRETRAINED,
        "loss_fn_name": "per_image",
        "optimizer": "adam",
        "learning_rate": 3e-3,
        "learning_rate_minimum": 1e-5,
        "max_gradient_norm": 0.0,
        "input_normalization": Z_SCORE,
        "crop_size": 128,
        "defect_crop_share": 0.6,
        "defect_crop_tries": 1,
        "jitter": 1.0,
        "held_out_split": "test",
        "classes": "all",
    },
}


def check_together(params: Params) -> None:
    """What no `Setting` can say."""
    check_setting(params["mask_rule"])
    if params["shrink"] * 4 % 1:
        raise UsageError(f"shrink must be a multiple of 0.25; got {params['shrink']!r}.")
    if params["encoder"] != encoder.NONE and params["unet_variant"] != resnet_unet.PRETRAINED:
        raise UsageError(
            f"encoder must be none unless unet_variant is {resnet_unet.PRETRAINED}; got "
            f"{params['encoder']!r}."
        )
