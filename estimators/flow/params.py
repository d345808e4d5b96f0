"""Flow++'s presets, and the values that each of its parameters may take."""

from typing import Any, Dict, Mapping

from gradwire.errors import UsageError
from gradwire.estimators.params import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    require_ranges,
    whole,
)
from gradwire.models.choices import require_choice

Params = Dict[str, Any]

# 0 switches off the decay, the clipping, `scale_loss` and `scale_grad`.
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

_REFERENCE: Params = {
    **TRAINING_DEFAULTS,
    "steps": 300_000,
    "batch_size": 32,  # 64 in all, on two ranks.
    "filters": 96,
    "blocks": 10,
    "components": 32,
    "heads": 4,
    "column_steps": 4,
    "channel_steps": 2,
    "inner_column_steps": 3,
    "dequant_steps": 4,
    "dequant_blocks": 2,
    "context_filters": 32,
    "context_blocks": 3,
    "image_size": 32,
    "input_channels": 3,
    "training_patches": 50_000,
    "held_out_patches": 500,
    "iw_samples": 4096,
    "iw_images": 8,
    "inversion_images": 8,
    "report_samples": 16,
}

_SMALL: Params = {
    **_REFERENCE,
    "steps": 2000,
    "batch_size": 4,
    "learning_rate": 5e-3,
    "learning_rate_warmup_steps": 30,
    "learning_rate_decay_steps": 2000,
    "dropout_rate": 0.0,
    "ema_decay": 0.99,
    "init_batch_size": 64,
    "filters": 16,
    "blocks": 1,
    "components": 4,
    "heads": 0,
    "column_steps": 4,
    "channel_steps": 2,
    "inner_column_steps": 2,
    "dequant_steps": 1,
    "dequant_blocks": 1,
    "context_filters": 8,
    "context_blocks": 1,
    "iw_samples": 32,
    "iw_images": 32,
}

_DEFAULT: Params = {**_SMALL, "steps": 1200, "learning_rate_decay_steps": 1200, "image_size": 16}

PRESETS = {"default": _DEFAULT, "small": _SMALL, "reference": _REFERENCE}

_RANGES = {
    "steps": whole(0, 10**9),
    "batch_size": whole(1, 4096),
    "learning_rate": POSITIVE,
    "learning_rate_warmup_steps": whole(0, 10**9),
    "learning_rate_decay_steps": whole(0, 10**9),
    "learning_rate_final_share": SHARE,
    "dropout_rate": BELOW_ONE,
    "ema_decay": BELOW_ONE,
    "max_grad_norm": NOT_NEGATIVE,
    "init_batch_size": whole(2, 65_536),
    "scale_loss": NOT_NEGATIVE,
    "scale_grad": NOT_NEGATIVE,
    "filters": whole(1, 4096),
    "blocks": whole(0, 100),
    "components": whole(1, 256),
    "heads": whole(0, 64),
    "column_steps": whole(0, 100),
    "channel_steps": whole(0, 100),
    "inner_column_steps": whole(0, 100),
    "dequant_steps": whole(0, 100),
    "dequant_blocks": whole(0, 100),
    "context_filters": whole(1, 4096),
    "context_blocks": whole(0, 100),
    "image_size": whole(4, 1024, multiple=4),
    "training_patches": whole(2, 10**7),
    "held_out_patches": whole(1, 10**6),
    "iw_samples": whole(1, 10**6),
    "iw_images": whole(0, 10**9),
    "inversion_images": whole(0, 10**9),
    "report_samples": whole(0, 1024),
}


def check_settings(params: Mapping[str, Any]) -> None:
    """Refuses an impossible value, quoting it and what is allowed."""
    given = {key: value for key, value in params.items() if value is not None or "scale" not in key}
    require_ranges(given, {key: allowed for key, allowed in _RANGES.items() if key in given})
    require_choice("input_channels", given.get("input_channels", 3), (1, 3))
    filters, heads = (given.get(key, _REFERENCE[key]) for key in ("filters", "heads"))
    if heads and filters % heads:
        raise UsageError(f"filters must be a multiple of heads, got {filters} and {heads}.")
    if not any(
        given.get(key, 1) for key in ("column_steps", "channel_steps", "inner_column_steps")
    ):
        raise UsageError(
            "One of column_steps, channel_steps and inner_column_steps must be above 0."
        )
    if given.get("scale_loss") and given.get("loss_scale") not in (None, "none"):
        raise UsageError(
            f"scale_loss={given['scale_loss']} is a fixed loss scale, but the job already has "
            f"{given['loss_scale']}. Leave one out, or add `--loss-scale none`."
        )
