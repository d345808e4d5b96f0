"""NCF's presets, and the values that each of its parameters may take."""

from typing import Any, Dict, List, Mapping

from gradwire.errors import UsageError
from gradwire.estimators.params import BELOW_ONE, POSITIVE, require_ranges, whole
from gradwire.models.choices import require_choice
from gradwire.models.precision import PRECISIONS
from gradwire.pipelines.ratings.layout import SEPARATORS
from gradwire.pipelines.ratings.times import DATE_ORDERS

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

READING = ("columns", "date_order", "encoding", "separator", "quotes")
"""The parameters of `read_ratings`."""

_REFERENCE = {
    **MODEL_DEFAULTS,
    "steps": 2840,  # 30 epochs of MovieLens 20M on two ranks.
    "batch_size": 524_288,
    "topk_rate_exponent": 0.0,
    "train_negatives": 4,
    "eval_negatives": 100,
    "min_ratings": 20,
    **dict.fromkeys(READING, "auto"),
    "generated_users": 20_000,
    "generated_items": 4000,
}

PRESETS = {
    "default": {
        **_REFERENCE,
        "steps": 2000,
        "batch_size": 1024,
        "num_factors": 32,
        "layer_sizes": "64,32,16",
        "separate_tables": True,
        "topk_rate_exponent": 0.3,
        "dropout": 0.0,
        "learning_rate": 0.0015,
        "beta_1": 0.9,
        "beta_2": 0.999,
        "generated_users": 2000,
        "generated_items": 1600,
    },
    "reference": _REFERENCE,
}

_RANGES = {
    "num_users": whole(1, 2**31 - 1),
    "num_items": whole(1, 2**31 - 1),
    "num_factors": whole(1, 4096),
    "dropout": BELOW_ONE,
    "learning_rate": POSITIVE,
    "beta_1": BELOW_ONE,
    "beta_2": BELOW_ONE,
    "topk_rate_exponent": BELOW_ONE,
    "epsilon": POSITIVE,
    "top_k": whole(1, 10**6),
    "val_batch_size": whole(2, 10**6),
    "steps": whole(0, 10**9),
    "batch_size": whole(1, 2**22),
    "train_negatives": whole(1, 1000),
    "eval_negatives": whole(1, 10_000),
    "min_ratings": whole(2, 10**9),
    "generated_users": whole(1, 10**6),
    "generated_items": whole(100, 10**6),
}
_CHOICES = {
    "precision": PRECISIONS,
    "date_order": ("auto", *DATE_ORDERS),
    "separator": ("auto", *SEPARATORS),
    "quotes": ("auto", "csv", "none"),
}


def check_model(params: Mapping[str, Any]) -> None:
    """Refuses an impossible value, quoting it and what is allowed."""
    require_ranges(params, {key: allowed for key, allowed in _RANGES.items() if key in params})
    for key, choices in _CHOICES.items():
        if key in params:
            require_choice(key, params[key], choices)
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
