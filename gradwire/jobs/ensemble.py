"""An ensemble's model directory: shared settings, and one whole model directory per member."""

import dataclasses
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

from gradwire.checkpoints.store import member_directory
from gradwire.errors import UsageError
from gradwire.files import parsing, read_stored, write_stored
from gradwire.jobs import spec as job_settings
from gradwire.jobs.spec import Settings

FILE_NAME = "ensemble.json"
FORMAT_VERSION = 1

_SWEPT_FLAGS = ("compressor", "memory", "communicator")
_RATIO = "compress_ratio"


class Ensemble(NamedTuple):
    members: int

    swept: Optional[str] = None
    """The parameter in which the members differ. Without one, they differ in their seeds."""

    values: List[str] = []  # noqa: RUF012 - never changed.

    def settings_of(self, member: int, shared: Settings) -> Settings:
        if self.swept is None:
            return dataclasses.replace(shared, seed=shared.seed + member)
        change: Dict[str, Any] = {self.swept: self.values[member]}
        try:
            own = job_settings.resolve(
                change if self.swept in _SWEPT_FLAGS else {"set": change}, shared
            )
        except UsageError as error:
            raise UsageError(str(error).replace("--set ", "--sweep ", 1)) from None
        # Another compressor starts from its defaults, but members are compared at one ratio.
        if self.swept == "compressor" and _RATIO in own.grace and _RATIO in shared.grace:
            return job_settings.resolve({"ratio": shared.grace[_RATIO]}, own)
        return own

    def name_of(self, member: int, shared: Settings) -> str:
        if self.swept is None:
            return f"seed={shared.seed + member}"
        return f"{self.swept}={self.values[member]}"

    def directories(self, model_dir: Path) -> List[Path]:
        return [member_directory(model_dir, member) for member in range(self.members)]

    def check(self, shared: Settings) -> None:
        """Refuses members that cannot be built, or that would need other examples."""
        if shared.sync != "sgd":
            raise UsageError(
                f"--sync {shared.sync} keeps the ranks of one model together, and an ensemble "
                "has a model on each rank. Leave one of them out."
            )
        if self.swept in ("batch_size", *shared.task().input_params):
            raise UsageError(
                f"--sweep {self.swept}: the members get the same batches, which depend on it. "
                "Train one job for each value instead."
            )
        if self.swept is not None and len(self.values) != self.members:
            raise UsageError(
                f"--sweep {self.swept} has {len(self.values)} value(s), but the job has "
                f"{self.members} compute rank(s), one for each member. Change --np or the values."
            )
        for member in range(self.members):
            self.settings_of(member, shared).task()

    def describe(self) -> str:
        swept = f" with --sweep {self.swept}={','.join(self.values)}" if self.swept else ""
        return f"an ensemble of {self.members}{swept}"

    def save(self, model_dir: Path) -> None:
        write_stored(model_dir / FILE_NAME, FORMAT_VERSION, self._asdict())


def load(model_dir: Path) -> Optional[Ensemble]:
    """None for the directory of a single model."""
    path = model_dir / FILE_NAME
    fields = read_stored(path, FORMAT_VERSION)
    with parsing(path):
        return None if fields is None else Ensemble(**fields)
