"""The classifiers' parameters and presets."""

import dataclasses
from typing import Dict, Tuple

from gradwire.models.classifiers import RESNETS, inputs_of
from gradwire.training.params import Params, Setting

_PREPROCESSINGS = ("inception", "vgg", "cifar", "none")
_SHARED = {
    "steps": Setting(0, at_least=0, at_most=10**9),
    "batch_size": Setting(1, at_least=1, at_most=4096),
    "optimizer": Setting("adam", one_of=("adam", "momentum", "rmsprop")),
    "loss": Setting("cross_entropy", one_of=("cross_entropy", "squared_error")),
    "learning_rate": Setting(1e-3, above=0, resumable=True),
    "learning_rate_decay_steps": Setting(0, at_least=0, at_most=10**9, resumable=True),
    "learning_rate_final_share": Setting(0.05, above=0, at_most=1, resumable=True),
    "weight_decay": Setting(0.0, at_least=0),
    "generated_examples": Setting(20_000, at_least=1, at_most=10**8, of_data=True),
    "generated_held_out": Setting(1000, at_least=1, at_most=10**6, of_data=True),
}
_OF_SOME = {
    "width": Setting(1.0, above=0, at_most=16),
    "dropout_rate": Setting(0.0, at_least=0, below=1),
    "batch_norm_momentum": Setting(0.9, at_least=0, below=1),
}


def declared_for(network: str) -> Tuple[Dict[str, Setting], Dict[str, Params]]:
    """`PARAMS` and `PRESETS`. A network has only those parameters that change it."""
    own = {"allcnn": _allcnn, "mnist": _mnist}
    presets = own[network]() if network in own else _slim(network)
    inputs = inputs_of(network)
    settings = {
        **_SHARED,
        "image_size": Setting(
            inputs.image_size, at_least=inputs.smallest_size, at_most=2048, of_data=True
        ),
        "input_channels": Setting(inputs.channels, one_of=(1, 3), of_data=True),
        "preprocessing": Setting(inputs.preprocessing, one_of=_PREPROCESSINGS, of_data=True),
        **{name: _OF_SOME[name] for name in _OF_SOME if name in presets["reference"]},
    }
    reference = {name: presets["reference"].get(name, settings[name].default) for name in settings}
    for name, value in {**reference, **presets["default"]}.items():
        settings[name] = dataclasses.replace(settings[name], default=value)
    return settings, {"reference": reference}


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
    default: Params = {"weight_decay": 0.0, "learning_rate": 1e-3}
    if network in RESNETS or network.startswith("inception"):
        reference.update(batch_norm_momentum=0.997)
        default.update(batch_norm_momentum=0.8, optimizer="adam")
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
