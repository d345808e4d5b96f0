"""A job's settings, each declared once. The command line reads them too, without any stack.

To add one, give `JobSettings` a field. Its flag, its check, its place in settings.json and in
`--config`, and whether a resumed job may change it all follow from that field. A model's parameters
are declared in its own params.py. A new field changes the stored format: raise `SETTINGS_VERSION`
in stored.py, and give it a default with which older jobs go on as they did.
"""

import dataclasses
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Union

from gradwire.compression.catalog import COMMUNICATORS, COMPRESSORS, MEMORIES
from gradwire.estimators import catalog
from gradwire.jobs import values
from gradwire.jobs.values import whole_number
from gradwire.training.params import SYNC_PARAMS


class Flag(NamedTuple):
    section: str
    """Each command takes whole sections, in cli/flags.py: "model", "batches", "length", "training",
    "saving", "compressor", "compression" and "exchange". The flags of "data" are added by name."""
    help: str
    parse: Callable[[str], Any] = str
    """Reads the value from text, and checks its range."""
    choices: Optional[Sequence[str]] = None
    metavar: Optional[str] = None

    resumable: bool = False
    """Whether a job may go on from its checkpoint with another value."""
    names_job: bool = False
    """Whether another value is another experiment: it gets another folder in runs/, and the rows of
    a comparison share it. With `--model-dir`, a `resumable` one still goes on from a checkpoint."""
    per_row: bool = False
    """Whether a row of `compare` may have a value of its own."""
    within: Optional[str] = None
    """The group of settings.json that holds the value, unless a field of `JobSettings` does."""


def _setting(
    default: Any, section: str, help: str, parse: Callable[[str], Any] = str, **others: Any
) -> Any:
    """`others` are the remaining fields of `Flag`."""
    flag = Flag(section, help, parse, **others)
    return dataclasses.field(default=default, metadata={"flag": flag})


@dataclasses.dataclass(frozen=True)
class JobSettings:
    model: str = _setting(
        dataclasses.MISSING,
        "model",
        "your own file.py, module or file.py:Class; or unet (the default), ncf, flow, allcnn, "
        "mnist, or a tf-slim network such as resnet_v1_50; a wrong name lists them all",
        catalog.locate,
        metavar="NAME",
        names_job=True,
    )
    data_path: Optional[str] = _setting(
        None, "data", "your data", metavar="PATH", resumable=True, names_job=True
    )
    on_bad_record: str = _setting(
        "fail",
        "data",
        "what to do about a file that cannot be read (default: fail)",
        choices=["fail", "skip"],
        resumable=True,
    )
    preset: str = _setting(
        "default",
        "batches",
        "default, for a CPU; or reference, the published recipe",
        resumable=True,
        names_job=True,
        per_row=True,
    )
    seed: int = _setting(
        0, "batches", "(default: 0)", whole_number(0), metavar="N", names_job=True, per_row=True
    )
    accumulate: int = _setting(
        1,
        "training",
        "batches whose mean gradient a rank takes for each step and exchange (default: 1)",
        whole_number(1),
        metavar="N",
        resumable=True,
        names_job=True,
        per_row=True,
    )
    epochs: Optional[int] = _setting(
        None,
        "length",
        "passes over the data",
        whole_number(1),
        metavar="N",
        resumable=True,
        per_row=True,
    )
    init_from: Optional[str] = _setting(
        None,
        "training",
        "a model directory or checkpoint to take weights from",
        metavar="PATH",
        resumable=True,
        names_job=True,
        per_row=True,
    )
    patience: Optional[int] = _setting(
        None,
        "training",
        "scores each checkpoint, and stops after N in a row that do not beat the best; 0 never "
        "stops (the default)",
        whole_number(0),
        metavar="N",
        resumable=True,
        per_row=True,
    )
    checkpoint_every: int = _setting(
        200, "saving", "(default: 200)", whole_number(1), metavar="STEPS", resumable=True
    )
    evaluations: Optional[int] = _setting(
        None,
        "saving",
        "saves and scores the model N times, evenly spaced, and keeps the best (default: scores it "
        "at the end)",
        whole_number(1),
        metavar="N",
        resumable=True,
    )
    sync: str = _setting(
        "sgd",
        "exchange",
        "sgd averages the gradients (the default); updates, the change of the weights, which suits "
        "strong compression; averaging, the models; pair, with one random peer and without "
        "waiting; adaptive is averaging at first, and then sgd",
        str.lower,
        choices=list(SYNC_PARAMS),
        names_job=True,
        per_row=True,
    )
    kernels: str = _setting(
        "onednn",
        "model",
        "the faster CPU kernels (onednn, the default), inexact ones too, or TensorFlow's own",
        str.lower,
        choices=["onednn", "winograd", "stock"],
        resumable=True,
        names_job=True,
        per_row=True,
    )
    precision: str = _setting(
        "fp32",
        "exchange",
        "bf16 speeds convolutions up on processors that have it (default: fp32)",
        str.lower,
        choices=["fp32", "bf16", "fp16"],
        resumable=True,
        names_job=True,
        per_row=True,
    )
    loss_scale: Union[None, str, float] = _setting(
        None,
        "exchange",
        "dynamic, none or a number (default: dynamic with fp16, else none)",
        values.loss_scale,
        metavar="SCALE",
        resumable=True,
        names_job=True,
        per_row=True,
    )


FLAGS: Dict[str, Flag] = {
    **{field.name: field.metadata["flag"] for field in dataclasses.fields(JobSettings)},
    # These set a parameter of the model or of the compression, which has the default.
    "steps": Flag(
        "length", "the step to end at", whole_number(0), metavar="N", per_row=True, within="params"
    ),
    "batch_size": Flag(
        "batches",
        "examples per rank",
        whole_number(1),
        metavar="N",
        names_job=True,
        per_row=True,
        within="params",
    ),
    "compressor": Flag(
        "compressor",
        f"{', '.join(COMPRESSORS)}; a sparsifier with a value coder, such as topk+sign; auto, "
        "which measures and picks one; or your own file.py:Class (default: none)",
        values.compressor,
        names_job=True,
        within="grace",
    ),
    "memory": Flag(
        "compression",
        "none, residual, or the compressor's own (default: what suits it)",
        values.name_among(MEMORIES),
        names_job=True,
        per_row=True,
        within="grace",
    ),
    "communicator": Flag(
        "compression",
        f"{', '.join(COMMUNICATORS)} (default: what suits it)",
        values.name_among(COMMUNICATORS),
        resumable=True,
        names_job=True,
        per_row=True,
        within="grace",
    ),
    "ratio": Flag(
        "compression",
        "the share of elements that a sparsifier sends (default: 0.01)",
        float,
        names_job=True,
        within="grace",
    ),
}


def spelling(name: str) -> str:
    """As the setting's flag is typed."""
    return "--data" if name == "data_path" else f"--{name.replace('_', '-')}"
