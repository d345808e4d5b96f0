"""NCF's parameters and presets."""

from typing import Any, Dict, List, Mapping

from gradwire.errors import UsageError
from gradwire.training.params import Setting, check

_DATE_ORDERS = ("auto", "dmy", "mdy", "ymd", "number")
_SEPARATORS = ("auto", "colons", "tab", "semicolon", "bar", "comma", "space")

# The data's fingerprint guards those that may change.
READING = {
    "columns": Setting("auto", of_data=True),
    "date_order": Setting("auto", one_of=_DATE_ORDERS, resumable=True, of_data=True),
    "encoding": Setting("auto", resumable=True, of_data=True),
    "separator": Setting("auto", one_of=_SEPARATORS, resumable=True, of_data=True),
    "quotes": Setting("auto", one_of=("auto", "csv", "none"), resumable=True, of_data=True),
}
"""The parameters of `read_ratings`."""

PARAMS = {
    "steps": 2000,
    "batch_size": Setting(1024, at_least=1, at_most=2**22),
    "num_factors": Setting(32, at_least=1, at_most=4096),
    "layer_sizes": "64,32,16",
    "separate_tables": True,
    "dropout": Setting(0.0, at_least=0, below=1),
    "learning_rate": Setting(0.0015, above=0, resumable=True),
    "beta_1": Setting(0.9, at_least=0, below=1),
    "beta_2": Setting(0.999, at_least=0, below=1),
    "epsilon": Setting(1e-8, above=0),
    "topk_rate_exponent": Setting(0.3, at_least=0, below=1),
    "top_k": Setting(10, at_least=1, at_most=10**6, of_data=True),
    "train_negatives": Setting(4, at_least=1, at_most=1000, of_data=True),
    "eval_negatives": Setting(100, at_least=1, at_most=10_000, of_data=True),
    "min_ratings": Setting(20, at_least=2, at_most=10**9, of_data=True),
    **READING,
    "generated_users": Setting(2000, at_least=1, at_most=10**6, of_data=True),
    "generated_items": Setting(1600, at_least=100, at_most=10**6, of_data=True),
}

MODEL_DEFAULTS: Dict[str, Any] = {
    "num_factors": 64,
    "layer_sizes": "256,256,128,64",
    "separate_tables": False,
    "dropout": 0.5,
    "learning_rate": 0.0045,
    "beta_1": 0.25,
    "beta_2": 0.5,
    "epsilon": 1e-8,
    "top_k": 10,
}
"""Of the model function, as published."""

PRESETS = {
    "reference": {
        **MODEL_DEFAULTS,
        "steps": 2840,  # 30 epochs of MovieLens 20M on two ranks.
        "batch_size": 524_288,
        "topk_rate_exponent": 0.0,
        "generated_users": 20_000,
        "generated_items": 4000,
    }
}

_OF_THE_MODEL_FUNCTION = {
    "num_users": Setting(1, at_least=1, at_most=2**31 - 1),
    "num_items": Setting(1, at_least=1, at_most=2**31 - 1),
    "val_batch_size": Setting(101, at_least=2, at_most=10**6),
    "precision": Setting("fp32", one_of=("fp32", "fp16")),
}


def check_model(params: Mapping[str, Any]) -> None:
    check({**PARAMS, **_OF_THE_MODEL_FUNCTION}, params)
    layer_sizes_in(params)


def layer_sizes_in(params: Mapping[str, Any]) -> List[int]:
    """From a sequence, or from the text that `--set` gives."""
    given = params["layer_sizes"]
    try:
        parts = given.strip("[]()").split(",") if isinstance(given, str) else given
        sizes = [int(str(part)) for part in parts]
    except (TypeError, ValueError):
        sizes = []
    if not sizes or min(sizes) < 1 or sizes[0] % 2:
        raise UsageError(
            "layer_sizes must be positive whole numbers, the first of them even, as in 64,32,16; "
            f"got {given!r}."
        )
    return sizes
