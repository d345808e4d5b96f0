"""An ensemble's model directory: shared settings, and one whole model directory per member."""

import dataclasses
from pathlib import Path
from typing import List, NamedTuple, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.store import member_directory
from gradwire.compression.catalog import PARTS
from gradwire.errors import UsageError
from gradwire.files import parsing, read_stored, write_stored
from gradwire.jobs import stored
from gradwire.jobs.request import JobFlags, filled
from gradwire.jobs.spec import JobSpec, resolve
from gradwire.pipelines.layout import Split
from gradwire.training.input_fn import InputFn
from gradwire.training.params import settings_in
from gradwire.user_code import is_reference

_RATIO = "compress_ratio"


class Ensemble(NamedTuple):
    members: int

    swept: Optional[str] = None
    """The parameter in which the members differ. Without one, they differ in their seeds."""

    values: List[str] = []  # noqa: RUF012 - never changed.

    @staticmethod
    def load(model_dir: Path) -> Optional["Ensemble"]:
        """None for the directory of a single model."""
        path = model_dir / stored.ENSEMBLE
        fields = read_stored(path, stored.ENSEMBLE_VERSION)
        with parsing(path):
            return None if fields is None else Ensemble(**fields)

    def save(self, model_dir: Path) -> None:
        write_stored(model_dir / stored.ENSEMBLE, stored.ENSEMBLE_VERSION, self._asdict())

    def spec_of(self, member: int, shared: JobSpec) -> JobSpec:
        if self.swept is None:
            return dataclasses.replace(shared, seed=shared.seed + member)
        change = {self.swept: self.values[member]}
        flags = filled(JobFlags, change) if self.swept in PARTS else JobFlags(set=change)
        try:
            own = resolve(flags, shared)
        except UsageError as error:
            raise UsageError(str(error).replace("--set ", "--sweep ", 1)) from None
        # Another compressor starts from its defaults, but members are compared at one ratio.
        if self.swept == "compressor" and _RATIO in own.grace and _RATIO in shared.grace:
            return resolve(JobFlags(ratio=shared.grace[_RATIO]), own)
        return own

    def name_of(self, member: int, shared: JobSpec) -> str:
        if self.swept is None:
            return f"seed={shared.seed + member}"
        return f"{self.swept}={self.values[member]}"

    def directories(self, model_dir: Path) -> List[Path]:
        return [member_directory(model_dir, member) for member in range(self.members)]

    def check(self, shared: JobSpec) -> None:
        """Refuses members that cannot be built, or that would need other examples."""
        if shared.sync != "sgd":
            raise UsageError(
                f"--sync {shared.sync} keeps the ranks of one model together, and an ensemble "
                "has a model on each rank. Leave one of them out."
            )
        if shared.evaluations or shared.patience:
            flag = "--evaluations" if shared.evaluations else "--patience"
            raise UsageError(f"{flag} is for a single model, not for an ensemble.")
        if self.swept == "compressor" and any(map(is_reference, self.values)):
            raise UsageError("--sweep takes built-in compressors. For your own, use compare.")
        setting = settings_in(shared.task_class.PARAMS).get(self.swept or "")
        if self.swept and (
            (setting and setting.of_data) or self.swept in _read_by_input_fn(shared)
        ):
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
            self.spec_of(member, shared).task()

    def describe(self) -> str:
        swept = f" with --sweep {self.swept}={','.join(self.values)}" if self.swept else ""
        return f"an ensemble of {self.members}{swept}"


def _read_by_input_fn(spec: JobSpec) -> Set[str]:
    if not spec.task_class.defines("input_fn"):
        return set()
    with tf.Graph().as_default():
        return InputFn(spec.task(), tf.estimator.ModeKeys.TRAIN, Split(1)).read_params
