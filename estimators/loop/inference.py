"""Uses a trained model: evaluation, prediction and export."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.checkpoints.aliases import cause_of, directory_alias
from gradwire.checkpoints.weights import WeightsReader
from gradwire.collectives.group import Group
from gradwire.errors import DataError
from gradwire.estimators.task import Picture, Task, TaskData
from gradwire.files import StorageError
from gradwire.gathering import allgather_object, map_sharded, shard, unshard
from gradwire.graphs import session_config
from gradwire.pipelines.transport.loading import require_most_readable

OnProgress = Callable[[int, int], None]
"""Takes how many of this rank's pieces of work are done, and how many it has."""

Voters = Sequence[Tuple[Task, Path]]
"""The other members of an ensemble. With any, the outputs are the vote of all."""


class Evaluated(NamedTuple):
    step: int
    metrics: Dict[str, Optional[float]]
    pictures: List[Picture]
    """Whole only on rank 0."""
    skipped: Sequence[str] = ()
    """One message for each bad held-out record that was left out."""


class _Model:
    """The model function in PREDICT mode, with the newest weights."""

    def __init__(
        self, task: Task, session: tf.Session, model_dir: Path, voters: Sequence["_Model"]
    ) -> None:
        self.session, self._task, self._voters = session, task, voters
        self.input, features = task.serving_input()
        spec = task.model_fn(features, None, tf.estimator.ModeKeys.PREDICT, task.params)
        self.outputs: Dict[str, tf.Tensor] = spec.predictions
        self.step = WeightsReader().restore(session, model_dir)

    def __call__(self, inputs: np.ndarray) -> Dict[str, np.ndarray]:
        own = dict(self.session.run(self.outputs, {self.input: inputs}))
        if not self._voters:
            return own
        return self._task.vote([own, *(voter(inputs) for voter in self._voters)])


@contextlib.contextmanager
def _restored(task: Task, model_dir: Path, voters: Voters = ()) -> Iterator[_Model]:
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(_restored(*voter)) for voter in voters]
        with tf.Graph().as_default(), tf.Session(config=session_config()) as session:
            yield _Model(task, session, model_dir, others)


def evaluate(
    task: Task,
    data: TaskData,
    model_dir: Path,
    on_progress: OnProgress,
    voters: Voters = (),
    is_thorough: bool = False,
) -> Evaluated:
    """Scores each chunk of held-out examples on one rank, and reduces the scores in their order."""
    examples = range(data.num_held_out)
    chunks, done = len(shard(examples[:: data.chunk_size])), itertools.count(1)
    with _restored(task, model_dir, voters) as model:

        def score(chunk: range) -> Sequence[Any]:
            outcomes = data.score_chunk(chunk, model)
            on_progress(next(done), chunks)
            return outcomes

        outcomes = map_sharded(score, examples, data.chunk_size)
        scores = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        skipped = [outcome for outcome in outcomes if isinstance(outcome, str)]
        require_most_readable(len(skipped), len(outcomes), "held-out records", *skipped[:1])
        pictures = data.pictures(scores, model) if Group.of_compute_ranks().rank == 0 else []
    further = task.examine(data, scores, [(task, model_dir), *voters], is_thorough)
    metrics = {**data.metrics(scores), **further.metrics}
    return Evaluated(model.step, metrics, [*further.pictures, *pictures], skipped)


def predict(
    task: Task,
    model_dir: Path,
    inputs: Union[Path, TaskData],
    out: Path,
    skip_bad: bool,
    on_progress: OnProgress,
    voters: Voters = (),
) -> Tuple[int, List[str]]:
    """Returns how many predictions all ranks made, and why they passed over the other inputs."""
    if isinstance(inputs, TaskData):
        jobs = inputs.prediction_jobs(out)
    else:
        jobs = task.prediction_jobs(inputs, out)
    with _restored(task, model_dir, voters) as model:
        allgather_object(None)  # No rank writes until all have listed the inputs.
        mine, outcomes = shard(jobs), []
        for job in mine:
            try:
                outcomes.append({"result": job(model)})
            except DataError as error:
                if not skip_bad:
                    raise DataError(f"{error} `--on-bad-record skip` passes over it.") from None
                outcomes.append({"fault": str(error)})
            on_progress(len(outcomes), len(mine))
        outcomes = unshard(outcomes)
    results = [outcome["result"] for outcome in outcomes if "result" in outcome]
    faults = [outcome["fault"] for outcome in outcomes if "fault" in outcome]
    if faults and not results:
        raise DataError(f"None of the {len(faults):,} input(s) can be read. {faults[0]}")
    if Group().rank == 0:
        task.write_predictions(results, out)
    return len(results), faults


def export(task: Task, model_dir: Path, out: Path) -> int:
    """Writes a SavedModel of TensorFlow's own ops, replacing an earlier one. Returns its step."""
    if (out / "variables").exists() and not (out / "saved_model.pb").exists():
        raise DataError(
            f"{out} has a `variables` that is not a SavedModel's. Choose another --out."
        )
    with _restored(task, model_dir) as model:
        try:
            out.mkdir(parents=True, exist_ok=True)
            with directory_alias(out) as alias:
                _write_saved_model(model, alias)
        except (OSError, tf.errors.OpError) as error:
            raise StorageError(f"Cannot write the export to {out}: {cause_of(error)}.") from None
        return model.step


def _write_saved_model(model: _Model, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out) as workspace:
        built = Path(workspace) / "model"
        builder = tf.saved_model.Builder(str(built))
        signature = tf.saved_model.predict_signature_def(
            {model.input.op.name: model.input}, model.outputs
        )
        builder.add_meta_graph_and_variables(
            model.session,
            [tf.saved_model.SERVING],
            {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
            clear_devices=True,
            strip_default_attrs=True,
        )
        builder.save()
        shutil.rmtree(out / "variables", ignore_errors=True)
        for name in ("saved_model.pb", "variables"):
            os.replace(built / name, out / name)
