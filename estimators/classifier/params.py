"""The classifiers' presets, and the values that each of their parameters may take."""

from typing import Any, Dict, Mapping

from gradwire.estimators.classifier.model_fn import LOSSES, OPTIMIZERS
from gradwire.estimators.params import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Range,
    require_ranges,
    whole,
)
from gradwire.models.choices import require_choice
from gradwire.models.classifiers import RESNETS, inputs_of
from gradwire.models.precision import PRECISIONS
from gradwire.pipelines.classification.preprocessing import PREPROCESSINGS

Params = Dict[str, Any]

_SHARED: Params = {
    "optimizer": "adam",
    "loss": "cross_entropy",
    "learning_rate": 1e-3,
    "learning_rate_decay_steps": 0,
    "learning_rate_final_share": 0.05,
    "weight_decay": 0.0,
    "generated_examples": 20_000,
    "generated_held_out": 1000,
}


def presets_of(network: str) -> Dict[str, Params]:
    """A network has only those parameters that change it."""
    inputs = inputs_of(network)
    shared = {
        **_SHARED,
        "image_size": inputs.image_size,
        "input_channels": inputs.channels,
        "preprocessing": inputs.preprocessing,
    }
    own = {"allcnn": _allcnn, "mnist": _mnist}
    presets = own[network]() if network in own else _slim(network)
    reference = {**shared, **presets["reference"]}
    return {"default": {**reference, **presets["default"]}, "reference": reference}


def _decaying_over(steps: int) -> Params:
    return {"steps": steps, "learning_rate_decay_steps": steps}


def _allcnn() -> Dict[str, Params]:
    reference = {
        "steps": 50_000,  # Each rank sees 100 times as many examples as CIFAR-10 has.
        "batch_size": 100,
        "optimizer": "rmsprop",
        "loss": "squared_error",
        "width": 1.0,
        "dropout_rate": 0.5,
        "batch_norm_momentum": 0.99,
    }
    default = {
        **_decaying_over(1000),
        "batch_size": 16,
        "optimizer": "adam",
        "loss": "cross_entropy",
        "learning_rate": 6e-3,
        "width": 0.25,
        "dropout_rate": 0.05,
        "batch_norm_momentum": 0.9,
    }
    return {"reference": reference, "default": default}


def _mnist() -> Dict[str, Params]:
    reference = {**_decaying_over(10_000), "batch_size": 32, "width": 2.0, "dropout_rate": 0.5}
    default = {**_decaying_over(1200), "learning_rate": 3e-3, "width": 1.0, "dropout_rate": 0.25}
    return {"reference": reference, "default": default}


def _slim(network: str) -> Dict[str, Params]:
    """The default is kept short for two CPU cores: too short to learn from."""
    reference: Params = {
        **_decaying_over(100_000),
        "batch_size": 32,
        "optimizer": "momentum",
        "learning_rate": 0.01,
        "weight_decay": 1e-4,
    }
    default: Params = {"weight_decay": 0.0}
    if network in RESNETS or network.startswith("inception"):
        reference.update(batch_norm_momentum=0.997)
        default.update(batch_norm_momentum=0.8, optimizer="adam", learning_rate=1e-3)
    else:
        default.update(learning_rate=1e-3)
    if network not in RESNETS:
        reference.update(dropout_rate=0.2 if network.startswith("inception") else 0.5)
    size, batch_size, steps, held_out = _SHORT_RUNS[network.replace("resnet_v2", "resnet_v1")]
    default.update(
        _decaying_over(steps), image_size=size, batch_size=batch_size, generated_held_out=held_out
    )
    return {"reference": reference, "default": default}


# Image size, batch size, steps, and generated held-out examples.
_SHORT_RUNS = {
    "inception_v1": (193, 4, 40, 200),
    "inception_v2": (64, 16, 50, 200),
    "inception_v3": (75, 16, 30, 200),
    "resnet_v1_50": (32, 16, 40, 200),
    "resnet_v1_101": (32, 16, 20, 200),
    "resnet_v1_152": (32, 16, 12, 200),
    "resnet_v1_200": (32, 16, 8, 200),
    "vgg_a": (224, 2, 10, 40),
    "vgg_16": (224, 2, 6, 20),
    "vgg_19": (224, 2, 5, 20),
    "alexnet_v2": (195, 8, 20, 200),
    "overfeat": (231, 4, 12, 100),
}

_CHOICES = {
    "optimizer": tuple(OPTIMIZERS),
    "loss": tuple(LOSSES),
    "input_channels": (1, 3),
    "preprocessing": PREPROCESSINGS,
    "precision": PRECISIONS,
}

_RANGES = {
    "steps": whole(0, 10**9),
    "batch_size": whole(1, 4096),
    "learning_rate": POSITIVE,
    "learning_rate_decay_steps": whole(0, 10**9),
    "learning_rate_final_share": SHARE,
    "weight_decay": NOT_NEGATIVE,
    "generated_examples": whole(1, 10**8),
    "generated_held_out": whole(1, 10**6),
    "width": Range("above 0 and at most 16", lambda value: 0 < value <= 16),
    "dropout_rate": BELOW_ONE,
    "batch_norm_momentum": BELOW_ONE,
}


def check_settings(network: str, params: Mapping[str, Any]) -> None:
    """Refuses an impossible value, quoting it and what is allowed."""
    for key, choices in _CHOICES.items():
        if key in params:
            require_choice(key, params[key], choices)
    ranges = {**_RANGES, "image_size": whole(inputs_of(network).smallest_size, 2048)}
    require_ranges(params, {key: allowed for key, allowed in ranges.items() if key in params})
