"""How a job keeps its ranks' models together: `--sync`, and the parameters of each choice."""

from typing import Any, Dict, Mapping, Optional

from gradwire import arguments
from gradwire.compression import Communicator, NoneCompressor
from gradwire.errors import UsageError
from gradwire.models.choices import require_choice
from gradwire.optimizers.averaging.pair import PairAveraging
from gradwire.optimizers.averaging.rule import Rule
from gradwire.optimizers.averaging.synchronous import (
    AveragingThenSGD,
    SynchronousAveraging,
    SynchronousSGD,
)
from gradwire.optimizers.averaging.updates import Updates

_AVERAGING = {"sync_alpha": 0.1, "sync_every": 1}

# The default of `sync_change_step` is for a job whose length in steps is not known.
PARAMETERS: Dict[str, Dict[str, Any]] = {
    "sgd": {},
    "averaging": _AVERAGING,
    "pair": {},
    "adaptive": {**_AVERAGING, "sync_change_step": 300},
    "updates": {"sync_every": 1},
}


def defaults(sync: str, steps: Optional[int] = None) -> Dict[str, Any]:
    require_choice("sync", sync, PARAMETERS)
    values = dict(PARAMETERS[sync])
    if "sync_change_step" in values and steps is not None:
        values["sync_change_step"] = max(steps, 0) // 2
    return values


def rule_in(params: Mapping[str, Any], grace: Communicator) -> Rule:
    """The rule that `params["sync"]` names, by default synchronous SGD."""
    sync = params.get("sync") or "sgd"
    given = {**defaults(sync), **params}
    if sync == "sgd":
        return SynchronousSGD(grace)
    if sync == "pair":
        if type(grace.compressor) is not NoneCompressor:
            raise UsageError(
                "Pair averaging moves whole models, and its ranks share none to take a change "
                f"from, so {type(grace.compressor).__name__} has nothing to compress. Use "
                "--compressor none, or --sync averaging."
            )
        return PairAveraging(params.get("seed", 0))
    every = arguments.count("sync_every", given["sync_every"])
    if sync == "updates":
        return Updates(every, grace)
    alpha = arguments.ratio("sync_alpha", given["sync_alpha"])
    if sync == "averaging":
        return SynchronousAveraging(alpha, every, grace)
    change_step = arguments.whole("sync_change_step", given["sync_change_step"], 0)
    return AveragingThenSGD(change_step, alpha, every, grace)
