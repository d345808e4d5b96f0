"""What a command asks of its ranks. The command line fills these in, without any stack."""

import dataclasses
import json
from typing import Any, Dict, List, Mapping, Optional, Sequence, Type, TypeVar, Union

from gradwire.jobs.settings import FLAGS
from gradwire.pipelines.layout import Split, choose_split

AUTO = "auto"
"""For `--preprocessors`: measure what is fastest. For `--preset`: look at the data."""

T = TypeVar("T")


_OneFieldForEachFlag: Any = dataclasses.make_dataclass(
    "_OneFieldForEachFlag",
    [(name, object, dataclasses.field(default=None)) for name in FLAGS],
    frozen=True,
)


@dataclasses.dataclass(frozen=True)
class JobFlags(_OneFieldForEachFlag):
    """What the command line says about a job. Each of `settings.FLAGS` is None unless given."""

    set: Mapping[str, str] = dataclasses.field(default_factory=dict)

    code: Sequence[str] = ()
    """The user's files and modules that the command line names. No others are ever run."""

    set_by: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each key of `set` that was not typed, the file that it comes from."""

    def given(self) -> Dict[str, Any]:
        return {flag: value for flag, value in vars(self).items() if value is not None}


DEFINING = (*(name for name, flag in FLAGS.items() if flag.names_job), "set")
"""The flags that make a job another experiment, and not a longer run of the same one."""


@dataclasses.dataclass(frozen=True)
class LayoutFlags:
    """Which ranks preprocess, and which compute."""

    pipeline: Optional[str] = None
    preprocessors: Union[None, int, str] = None
    also_compute: Optional[bool] = None
    delivery: Optional[str] = None

    def split(self, ranks: int) -> Split:
        assert not isinstance(self.preprocessors, str), "auto is measured first"
        return choose_split(
            ranks, self.pipeline, self.preprocessors, self.also_compute, self.delivery
        )


@dataclasses.dataclass(frozen=True)
class Request:
    model_dir: str
    job: JobFlags = JobFlags()
    layout: LayoutFlags = LayoutFlags()
    command_line: Sequence[str] = ()
    link_mbits: Optional[float] = None
    link_delay_ms: Optional[float] = None

    @property
    def emulated_link(self) -> Dict[str, float]:
        """What `--link` and `--link-delay` gave, as result.json has it."""
        link = {"link_mbits": self.link_mbits, "link_delay_ms": self.link_delay_ms}
        return {key: value for key, value in link.items() if value is not None}

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls: Type[T], text: str) -> T:
        values = json.loads(text)
        job, layout = JobFlags(**values["job"]), LayoutFlags(**values["layout"])
        return filled(cls, values, job=job, layout=layout)


@dataclasses.dataclass(frozen=True)
class TrainRequest(Request):
    swept: Optional[str] = None
    swept_values: Sequence[str] = ()
    schedule: Sequence[Sequence[int]] = ()
    profile: bool = False
    checkpoint_seconds: Optional[float] = None


@dataclasses.dataclass(frozen=True)
class UseRequest(Request):
    """For the commands on a trained model."""

    out: Optional[str] = None
    checkpoint: Union[str, int] = "last"
    probabilities: bool = False
    overlays: bool = False
    user: Sequence[str] = ()
    serving: bool = False

    def options(self) -> Dict[str, Any]:
        """The flags that were given, among those that only some tasks understand."""
        names = ("probabilities", "overlays", "user")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


@dataclasses.dataclass(frozen=True)
class SampleRequest(UseRequest):
    count: int = 64
    sample_seed: int = 0


@dataclasses.dataclass(frozen=True)
class TuneRequest(Request):
    seconds: float = 3.0
    confirm: int = 3
    plan_for: Optional[int] = None
    link: Optional[float] = None
    round_trip_ms: Optional[float] = None
    training_command: str = ""
    """The command that trains this job, without the flags that `tune` is to find."""


@dataclasses.dataclass(frozen=True)
class CompareRequest(Request):
    compressors: Sequence[str] = ()
    """The rows that this command trains, each in a launch of its own."""

    seeds: Sequence[int] = ()
    """Each row has a run from each."""

    is_default: bool = False
    """Whether `compressors` are the default rows, since no flag or folder named any."""

    turn: Optional[int] = None
    """The run to train now. None writes only the table."""

    failed: List[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class EstimateRequest(Request):
    """Its `model_dir` may be empty, or any checkpoint."""

    compressors: Sequence[str] = ()
    step_ms: Optional[float] = None
    link: float = 1000.0
    round_trip_ms: float = 1.0
    ranks: Sequence[int] = (8,)
    ranks_per_host: int = 1


def filled(kind: Type[T], values: Mapping[str, Any], **others: Any) -> T:
    """Makes a dataclass from those of the `values` that it has a field for."""
    given = {name: value for name, value in {**values, **others}.items() if value is not None}
    names = {each.name for each in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in given.items() if name in names})
