"""The U-Net job's parameters and presets. The command line reads them too, without any stack."""

from gradwire.training.params import Setting

_ACTIVATIONS = ("relu", "leaky_relu", "elu", "selu", "crelu", "prelu_shared", "prelu_not_shared")
_INITIALIZERS = ("he_normal", "he_uniform", "glorot_normal", "glorot_uniform", "orthogonal")
_LOSSES = (
    *("x-entropy", "l2_loss", "dice_sorensen", "dice_jaccard"),
    *("adaptive_loss", "dice_and_entropy", "per_image"),
)
_NORMALIZATIONS = ("zero_centered", "zero_one", "local_contrast", "z_score")
_AUGMENTATIONS = ("none", "flips", "flips_and_turns", "reference")
_LAYOUTS = ("auto", "masks", "voc", "labelme", "coco", "yolo", "mvtec")

PARAMS = {
    "steps": 640,
    "batch_size": Setting(2, at_least=1, at_most=4096),
    "unet_variant": Setting("tinyUNet", one_of=("tinyUNet", "original", "resnet18", "resnet8")),
    "encoder": "none",
    "activation_fn": Setting("relu", one_of=_ACTIVATIONS),
    "weight_init_method": Setting("he_uniform", one_of=_INITIALIZERS),
    "compute_format": Setting("NHWC", one_of=("NHWC", "NCHW")),
    "loss_fn_name": Setting("per_image", one_of=_LOSSES),
    "optimizer": Setting("rmsprop", one_of=("rmsprop", "adam")),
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
    "input_normalization": Setting("local_contrast", one_of=_NORMALIZATIONS),
    "shrink": Setting(1.0, at_least=1, at_most=16, of_data=True),
    "crop_size": Setting(64, at_least=16, at_most=2048, multiple_of=16, of_data=True),
    "crops_per_image": Setting(16, at_least=1, at_most=4096, of_data=True),
    "defect_crop_share": Setting(0.55, at_least=0, at_most=1, of_data=True),
    "defect_crop_tries": Setting(16, at_least=1, at_most=256, of_data=True),
    "augmentation": Setting("flips", one_of=_AUGMENTATIONS, of_data=True),
    "jitter": Setting(0.0, at_least=0, at_most=1, of_data=True),
    "validation_share": Setting(None, at_least=0, at_most=0.5, of_data=True),
    "held_out_share": Setting(0.2, above=0, at_most=1, of_data=True),
    "held_out_split": Setting("val", one_of=("val", "test"), of_data=True),
    "missing_mask": Setting("fail", one_of=("fail", "clean"), of_data=True),
    "mask_rule": Setting("auto", of_data=True),
    "layout": Setting("auto", one_of=_LAYOUTS, of_data=True),
    "boxes": Setting("fail", one_of=("fail", "fill"), of_data=True),
    "classes": Setting("named", one_of=("named", "all", "merged"), of_data=True),
    "threshold": Setting(None, above=0, below=1, resumable=True, of_scores=True),
    "min_area": Setting(None, at_least=1, at_most=2**26, resumable=True, of_scores=True),
    "tile_size": Setting(
        768,
        at_least=288,  # The margins of a tile, and two blocks between them.
        at_most=4096,
        multiple_of=16,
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
        "unet_variant": "resnet18",
        "loss_fn_name": "per_image",
        "optimizer": "adam",
        "learning_rate": 3e-3,
        "learning_rate_minimum": 1e-5,
        "max_gradient_norm": 0.0,
        "input_normalization": "z_score",
        "crop_size": 128,
        "defect_crop_share": 0.6,
        "defect_crop_tries": 1,
        "jitter": 1.0,
        "held_out_split": "test",
        "classes": "all",
    },
}
