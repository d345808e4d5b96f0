"""Flow++'s parameters and presets."""

from typing import Any, Dict, Mapping

from gradwire.errors import UsageError
from gradwire.training.params import Params, Setting, check

GROUP_STEPS = ("column_steps", "channel_steps", "inner_column_steps")
"""`Architecture.steps`, as three parameters."""


def _depth(default: int) -> Setting:
    return Setting(default, at_least=0, at_most=100)


# 0 switches off the decay, the clipping, `scale_loss` and `scale_grad`.
PARAMS: Dict[str, Any] = {
    "steps": 1200,
    "batch_size": Setting(4, at_least=1, at_most=4096),
    "learning_rate": Setting(5e-3, above=0, resumable=True),
    "learning_rate_warmup_steps": Setting(30, at_least=0, at_most=10**9, resumable=True),
    "learning_rate_decay_steps": Setting(1200, at_least=0, at_most=10**9, resumable=True),
    "learning_rate_final_share": Setting(0.05, above=0, at_most=1, resumable=True),
    "dropout_rate": Setting(0.0, at_least=0, below=1),
    "ema_decay": Setting(0.99, at_least=0, below=1),
    "max_grad_norm": Setting(1.0, at_least=0),
    "init_batch_size": Setting(64, at_least=2, at_most=65_536),
    "scale_loss": Setting(0.0, at_least=0, resumable=True),
    "scale_grad": Setting(0.0, at_least=0),
    "filters": Setting(16, at_least=1, at_most=4096),
    "blocks": _depth(1),
    "components": Setting(4, at_least=1, at_most=256),
    "heads": Setting(0, at_least=0, at_most=64),
    "column_steps": _depth(4),
    "channel_steps": _depth(2),
    "inner_column_steps": _depth(2),
    "dequant_steps": _depth(1),
    "dequant_blocks": _depth(1),
    "context_filters": Setting(8, at_least=1, at_most=4096),
    "context_blocks": _depth(1),
    "image_size": Setting(16, at_least=4, at_most=1024, multiple_of=4, of_data=True),
    "input_channels": Setting(3, one_of=(1, 3), of_data=True),
    "training_patches": Setting(50_000, at_least=2, at_most=10**7, of_data=True),
    "held_out_patches": Setting(500, at_least=1, at_most=10**6, of_data=True),
    "iw_samples": Setting(32, at_least=1, at_most=10**6, resumable=True),
    "iw_images": Setting(32, at_least=0, at_most=10**9, resumable=True),
    "inversion_images": Setting(8, at_least=0, at_most=10**9, resumable=True),
    "report_samples": Setting(16, at_least=0, at_most=1024, resumable=True),
}

TRAINING_DEFAULTS: Params = {
    "learning_rate": 3e-4,
    "learning_rate_warmup_steps": 2000,
    "learning_rate_decay_steps": 0,
    "learning_rate_final_share": 0.05,
    "dropout_rate": 0.2,
    "ema_decay": 0.999,
    "max_grad_norm": 1.0,
    "init_batch_size": 128,
    "scale_loss": 0.0,
    "scale_grad": 0.0,
}
"""Of the model function, as published."""

PRESETS: Dict[str, Params] = {
    "small": {"steps": 2000, "learning_rate_decay_steps": 2000, "image_size": 32},
    "reference": {
        **TRAINING_DEFAULTS,
        "steps": 300_000,
        "batch_size": 32,  # 64 in all, on two ranks.
        "filters": 96,
        "blocks": 10,
        "components": 32,
        "heads": 4,
        "inner_column_steps": 3,
        "dequant_steps": 4,
        "dequant_blocks": 2,
        "context_filters": 32,
        "context_blocks": 3,
        "image_size": 32,
        "iw_samples": 4096,
        "iw_images": 8,
    },
}


def check_settings(params: Mapping[str, Any]) -> None:
    """Refuses an impossible value, quoting it and what is allowed."""
    given = {key: value for key, value in params.items() if value is not None or "scale" not in key}
    check(PARAMS, given)
    filters, heads = (given.get(key, PRESETS["reference"][key]) for key in ("filters", "heads"))
    if heads and filters % heads:
        raise UsageError(f"filters must be a multiple of heads, got {filters} and {heads}.")
    if not any(given.get(key, 1) for key in GROUP_STEPS):
        raise UsageError(
            "One of column_steps, channel_steps and inner_column_steps must be above 0."
        )
    if given.get("scale_loss") and given.get("loss_scale") not in (None, "none"):
        raise UsageError(
            f"scale_loss={given['scale_loss']} is a fixed loss scale, but the job already has "
            f"{given['loss_scale']}. Leave one out, or add `--loss-scale none`."
        )
