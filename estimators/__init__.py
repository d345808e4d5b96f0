"""Estimator model functions, and the loop that trains, evaluates and exports them."""

import importlib
from typing import Any

# Imported on first use, so that the command line can read `catalog` without TensorFlow.
_PUBLIC = {
    "UNet_v1": "gradwire.estimators.unet.model_fn",
    "flow_model_fn": "gradwire.estimators.flow.model_fn",
    "ncf_model_fn": "gradwire.estimators.ncf.model_fn",
    "ncf_model_ops": "gradwire.estimators.ncf.model_fn",
    "classifier_model_fn": "gradwire.estimators.classifier.model_fn",
}

__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
