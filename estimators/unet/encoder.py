"""Finds published ResNet-18 weights, and names and orders them as `ResNetUNet` does."""

import os
import re
from pathlib import Path
from typing import Dict

import numpy as np

from gradwire.errors import DataError, SetupError
from gradwire.files import user_path
from gradwire.lazy import import_needed
from gradwire.models.resnet_unet import STAGES

NONE, PUBLISHED = "none", "timm/resnet18.a1_in1k"

_FILE_NAME = "model.safetensors"
_PINNED = {PUBLISHED: "491b427b45c94c7fb0e78b5474cc919aff584bbf"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PURPOSE = "A pretrained encoder"
_LEAVES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def locate(encoder: str) -> Path:
    """`encoder` is a file, its folder, or a model on the Hugging Face Hub, which is cached."""
    path = user_path(encoder)
    if path.exists() or not _HUB_NAME.fullmatch(encoder):
        path = path / _FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise DataError(f"encoder={encoder}: there is no file {path}.")
        return path
    return _from_hub(encoder)


def _from_hub(encoder: str) -> Path:
    """A pinned revision in the cache needs no request. If one fails, the cache's latest serves."""
    hub = import_needed("huggingface_hub", _PURPOSE)
    import_needed("huggingface_hub.utils", _PURPOSE).disable_progress_bars()
    # The last client for Python 3.7 is older than these two variables.
    cache = os.path.expanduser(os.path.expandvars(os.environ.get("HF_HUB_CACHE", ""))) or None
    token = os.environ.get("HF_TOKEN", "").strip() or None
    if hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        token = None
    revision = _PINNED.get(encoder)
    cached = hub.try_to_load_from_cache(encoder, _FILE_NAME, cache, revision)
    if revision and isinstance(cached, str):
        return Path(cached)
    try:
        return Path(
            hub.hf_hub_download(
                encoder, _FILE_NAME, revision=revision, cache_dir=cache, token=token
            )
        )
    except (OSError, ValueError) as error:
        cached = hub.try_to_load_from_cache(encoder, _FILE_NAME, cache)
        if isinstance(cached, str):
            return Path(cached)
        cause = " ".join(str(error).split())[:160].rstrip(".")
        raise SetupError(f"{encoder} is no folder, and cannot be downloaded: {cause}.") from None


def read_encoder(encoder: str, channels: int) -> Dict[str, np.ndarray]:
    """By name within the scope `encoder`. Grey images get the sum of the colours' filters."""
    path, safetensors = locate(encoder), import_needed("safetensors", _PURPOSE)
    try:
        saved = import_needed("safetensors.numpy", _PURPOSE).load(path.read_bytes())
    except (safetensors.SafetensorError, OSError, KeyError, TypeError) as error:
        raise DataError(f"{path}: cannot be read as safetensors in float32: {error}.") from None
    weights = {}
    for name, value in saved.items():
        *scopes, leaf = name.split(".")
        if scopes and scopes[0] in ("conv1", "bn1", *STAGES) and leaf in _LEAVES:
            is_kernel = value.ndim == 4
            own = "/".join([*scopes, "kernel" if is_kernel else _LEAVES[leaf]])
            weights[own] = value.transpose(2, 3, 1, 0) if is_kernel else value
    if channels == 1 and "conv1/kernel" in weights:
        weights["conv1/kernel"] = weights["conv1/kernel"].sum(axis=2, keepdims=True)
    return weights


def require_fit(encoder: str, weights: Dict[str, np.ndarray], shapes: Dict[str, tuple]) -> None:
    for name in sorted({*weights, *shapes}):
        found = weights[name].shape if name in weights else "none"
        if found != shapes.get(name) or not np.isfinite(weights[name]).all():
            fault = "is not finite" if found == shapes.get(name) else f"has the shape {found}"
            raise DataError(
                f"encoder={encoder}: is not a ResNet-18 as timm or torchvision save it: its {name} "
                f"{fault}, where {shapes.get(name, 'none')} is needed."
            )
