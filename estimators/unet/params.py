"""The U-Net job's parameters and presets."""

from gradwire.estimators.params import Setting
from gradwire.estimators.unet.tiles import MARGIN
from gradwire.models.activations import ACTIVATIONS
from gradwire.models.image_layers import DATA_FORMATS
from gradwire.models.normalization import NORMALIZATIONS
from gradwire.models.segmentation_losses import LOSSES
from gradwire.models.unet import SIZE_MULTIPLE, VARIANTS
from gradwire.models.weights import INITIALIZERS
from gradwire.pipelines.segmentation.crops import AUGMENTATIONS
from gradwire.pipelines.segmentation.mask_rules import AUTO

PARAMS = {
    "steps": 700,
    "batch_size": Setting(2, at_least=1, at_most=4096),
    "unet_variant": Setting("tinyUNet", one_of=[*VARIANTS]),
    "activation_fn": Setting("relu", one_of=[*ACTIVATIONS]),
    "weight_init_method": Setting("he_uniform", one_of=[*INITIALIZERS]),
    "compute_format": Setting("NHWC", one_of=DATA_FORMATS),
    "loss_fn_name": Setting("dice_and_entropy", one_of=[*LOSSES]),
    "learning_rate": Setting(6e-4, above=0, resumable=True),
    "learning_rate_decay_factor": Setting(0.8, above=0, at_most=1, resumable=True),
    "learning_rate_decay_steps": Setting(100, at_least=1, at_most=10**9, resumable=True),
    "learning_rate_minimum": Setting(3e-5, at_least=0, resumable=True),
    "rmsprop_decay": Setting(0.9, above=0, below=1),
    # On top of the delay of error feedback, momentum overshoots.
    "rmsprop_momentum": Setting(0.0, at_least=0, below=1),
    "weight_decay": Setting(1e-5, at_least=0),
    "apply_manual_loss_scaling": Setting(False, one_of=(False, True)),
    "debug_verbosity": Setting(0, one_of=(0, 1, 2), resumable=True),
    "input_channels": Setting(1, one_of=(1, 3), of_data=True),
    "input_normalization": Setting("local_contrast", one_of=[*NORMALIZATIONS]),
    "crop_size": Setting(
        64, at_least=SIZE_MULTIPLE, at_most=2048, multiple_of=SIZE_MULTIPLE, of_data=True
    ),
    "crops_per_image": Setting(16, at_least=1, at_most=4096, of_data=True),
    "defect_crop_share": Setting(0.75, at_least=0, at_most=1, of_data=True),
    "augmentation": Setting("flips", one_of=AUGMENTATIONS, of_data=True),
    "held_out_share": Setting(0.2, above=0, at_most=1, of_data=True),
    "held_out_split": Setting("val", one_of=("val", "test"), of_data=True),
    "missing_mask": Setting("fail", one_of=("fail", "clean"), of_data=True),
    "mask_rule": Setting(AUTO, of_data=True),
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
        "rmsprop_momentum": 0.8,
        "input_normalization": "zero_centered",
        "crop_size": 512,
        "crops_per_image": 1,
        "defect_crop_share": 1.0,
        "augmentation": "reference",
    }
}
