"""What each rank of `train` runs."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Callable, List, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire import ownership
from gradwire.cc_ops import kernel_choice
from gradwire.checkpoints.disks import catch_up
from gradwire.checkpoints.resizing import check_size
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.files import reporting_storage_errors
from gradwire.graphs import has_gpu
from gradwire.jobs import directory, evaluate, results, size_schedule, stored, tune
from gradwire.jobs.console import Console
from gradwire.jobs.data import (
    Data,
    describe_choices,
    open_data,
    open_input,
    require_the_same_everywhere,
    with_params_chosen,
)
from gradwire.jobs.directory import FolderContents
from gradwire.jobs.ensemble import Ensemble
from gradwire.jobs.job import Job
from gradwire.jobs.record import RunRecord
from gradwire.jobs.request import AUTO, TrainRequest
from gradwire.jobs.spec import JobSpec, is_same_data, refuse_contradictions, resolve
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import steps_per_epoch
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Feed, FeedOptions
from gradwire.runtime import leaving
from gradwire.training import held_out, loop
from gradwire.training.hooks import Ending, LoopHook
from gradwire.training.input_fn import count_batches
from gradwire.training.loop import TrainingSummary
from gradwire.training.trained import CALIBRATION

_QUEUED_BATCHES = 2
_FILES_OF_MODELS = {"unet": (CALIBRATION, "held_out.csv"), "ncf": ("ids.npz",)}


def train(
    request: TrainRequest, console: Console, on_accepted: Optional[Callable[[JobSpec], None]] = None
) -> None:
    """Settles the job's settings, opens its data, trains, evaluates and writes the results.

    A comparison passes `on_accepted`. Rank 0 calls it once the job has passed its checks, and
    before its folder is made. Such a job takes no defaults from a settings.json in that folder.
    """
    model_dir, everyone = Path(request.model_dir), Group.of_all_ranks()
    catch_up(everyone, model_dir)
    claim = directory.Claim(model_dir)
    saved = directory.read_on_all_ranks(model_dir, request.job)
    if not saved.has_checkpoint:
        saved = FolderContents(False, None, None) if on_accepted else _as_recipe(saved, request)
        if saved.spec:
            console.say(f"Settings: those in {model_dir / stored.SETTINGS}, and the flags")
    request = _continuing_ensemble(request, saved.ensemble)
    spec = _resolved(request, saved)
    if not saved.has_checkpoint:
        spec = with_params_chosen(spec, request.job)
    spec, data = _with_data(spec, saved, model_dir, console)
    spec, caveats = _with_shared_kernels(spec)

    # What cannot work is refused before the folder is made.
    lay_out = functools.partial(_ensemble_under, request, spec, data, saved)
    is_given = request.layout.preprocessors != AUTO
    split = request.layout.split(everyone.size) if is_given else Split(everyone.size)
    ensemble = lay_out(split) if is_given else None
    _check_schedule(request, lay_out)
    if data.examples is None and not spec.task_class.defines("evaluate"):
        held_out.rehearse(spec.task(trains=False))
    if everyone.rank == 0:
        ownership.require_own(model_dir, _files_to_write(request, spec))
    if on_accepted and everyone.rank == 0:
        on_accepted(spec)
    claim.take()
    allgather_value(everyone, None)
    console.keep_log(model_dir)

    spec = tune.with_compressor_chosen(spec, data, split, console)
    if not is_given:
        split = tune.split_for_training(request, spec, data, saved, console)
        ensemble = lay_out(split)
    spec = tune.with_delay_chosen(spec, data, split, console)
    spec = _with_checkpoints_spaced(dataclasses.replace(spec, ranks=split.compute_ranks), data)
    if ensemble is not None:
        directory.require_shared(model_dir)
    if everyone.rank == 0:
        directory.save(model_dir, spec, ensemble)
        with reporting_storage_errors(model_dir):
            spec.task(trains=False).keep(data.examples, model_dir)
            stale = model_dir / CALIBRATION
            if not saved.has_checkpoint and stale.is_file() and ownership.is_own(stale):
                stale.unlink()
    job = Job.of(spec, model_dir, ensemble)
    notes = _announce(job, split, saved.has_checkpoint, caveats, console)

    before = saved.spec if saved.has_checkpoint else None
    record = RunRecord(model_dir, request.command_line, before, spec, console)
    try:
        with tf.Graph().as_default():
            trained = _run(job, data, split, request, console, record)
    except Exception as error:
        record.end("failed", error=str(error))
        raise
    if trained is not None:
        record.end(trained.ending.name.lower(), steps=[trained.first_step, trained.steps])
        _conclude(job, data, split, trained, request, notes, console)


def _files_to_write(request: TrainRequest, spec: JobSpec) -> List[str]:
    """The files that this job writes beside those that every job has."""
    names = list(_FILES_OF_MODELS.get(spec.model, ()))
    if request.profile:
        names.append(stored.TRACE)
    if request.layout.preprocessors == AUTO:
        names += [tune.FILE_NAME, tune.CHART_NAME]
    return names


def _as_recipe(saved: FolderContents, request: TrainRequest) -> FolderContents:
    spec = saved.spec and saved.spec.as_recipe(request.job)
    ensemble = saved.ensemble if spec and request.layout.delivery != "shard" else None
    return FolderContents(False, spec, ensemble)


def _continuing_ensemble(request: TrainRequest, ensemble: Optional[Ensemble]) -> TrainRequest:
    if ensemble is None:
        return request
    layout = dataclasses.replace(request.layout, delivery=request.layout.delivery or "replicate")
    request = dataclasses.replace(request, layout=layout)
    if request.swept:
        return request
    return dataclasses.replace(request, swept=ensemble.swept, swept_values=ensemble.values)


def _resolved(request: TrainRequest, saved: FolderContents) -> JobSpec:
    spec = resolve(request.job, saved.spec and saved.spec.following_edits())
    if saved.spec and saved.has_checkpoint:
        spec = dataclasses.replace(spec, init_from=saved.spec.init_from)  # It has been used.
    return dataclasses.replace(spec, directory=Path(request.model_dir))


def _with_data(
    spec: JobSpec, saved: FolderContents, model_dir: Path, console: Console
) -> Tuple[JobSpec, Data]:
    spec.task()  # Refuses a compressor that may not be loaded.
    data = open_data(spec, console)
    require_the_same_everywhere(data, console)
    spec, before = data.completing(spec), saved.spec
    if before is None or not saved.has_checkpoint:
        return spec, data
    has_changed = not is_same_data(before.data_fingerprint, data.fingerprint)
    if has_changed and data.is_known_by_its_files and before.data_path == spec.data_path:
        console.warn(f"The files in {spec.data_path} have changed since the job's last run.")
        before = dataclasses.replace(before, data_fingerprint=data.fingerprint)
    refuse_contradictions(before, spec, model_dir)
    return spec, data


def _with_shared_kernels(spec: JobSpec) -> Tuple[JobSpec, List[str]]:
    """Falls back to the stock kernels unless every host has oneDNN. Also returns any caveats."""
    mine = spec.chosen_kernels().use(), kernel_choice.caveats(spec.kernels, spec.precision)
    kernels, caveats = zip(*allgather_value(Group.of_all_ranks(), mine))
    if kernel_choice.STOCK in kernels:
        spec = dataclasses.replace(spec, kernels=kernel_choice.STOCK)
        spec.chosen_kernels().use()
    return spec, list(dict.fromkeys(text for each in caveats for text in each))


def _ensemble_under(
    request: TrainRequest, spec: JobSpec, data: Data, saved: FolderContents, split: Split
) -> Optional[Ensemble]:
    """Refuses a split that does not suit the data or the folder. None for a single model."""
    if data.examples:
        steps_per_epoch(len(data.examples.training), spec.params["batch_size"], split.shards)
    ensemble = None
    if split.is_ensemble:
        ensemble = Ensemble(split.compute_ranks, request.swept, list(request.swept_values))
        ensemble.check(spec)
    if saved.has_checkpoint and ensemble != saved.ensemble:
        both = saved.ensemble, ensemble
        held, wanted = (one.describe() if one else "a single model" for one in both)
        raise UsageError(
            f"{request.model_dir} holds {held}, not {wanted}. Choose another --model-dir."
        )
    return ensemble


def _check_schedule(request: TrainRequest, lay_out: Callable[[Split], object]) -> None:
    for step, ranks in request.schedule:
        asker = f"--schedule {ranks}@step{step}"
        check_size(ranks, asker)
        try:
            lay_out(request.layout.split(ranks))
        except UsageError as error:
            raise UsageError(f"{asker}: {error}") from None


def _with_checkpoints_spaced(spec: JobSpec, data: Data) -> JobSpec:
    """Under `--evaluations`, spaces the checkpoints evenly, since they are what is scored."""
    if not spec.evaluations:
        return spec
    steps, ranks = spec.params["steps"], spec.ranks or 1
    if spec.epochs and data.examples:
        length = len(data.examples.training)
        steps = spec.epochs * steps_per_epoch(length, spec.params["batch_size"], ranks)
    elif spec.epochs:
        counted = count_batches(spec.task()) if Group().rank == 0 else None
        steps = spec.epochs * (allgather_value(Group(), counted)[0] or 0) // ranks
    if spec.epochs:
        steps //= spec.accumulate
    return dataclasses.replace(spec, checkpoint_every=max(1, math.ceil(steps / spec.evaluations)))


def _announce(
    job: Job, split: Split, is_resumed: bool, caveats: List[str], console: Console
) -> List[str]:
    """Says what the job is about to do, and returns the notes that its report repeats."""
    graces = [member.spec.grace for member in job.members]
    parts = dict.fromkeys(f"memory {one['memory']}, {one['communicator']}" for one in graces)
    compression = f" with {job.describe_compression()} ({' / '.join(parts)})"
    if job.spec.prefers_own_grace:  # The loop says it, once it has built the model.
        compression = ""
    console.say(
        f"{'Resuming' if is_resumed else 'Training'} {job.spec.title} on {split.compute_ranks} "
        f"rank(s){compression}, in {job.directory}"
    )
    if job.spec.chosen and not is_resumed:
        lines = map(": ".join, describe_choices(job.spec).items())
        console.say("\n  ".join(["From the data, --preset auto chose:", *lines]))
    notes = [*filter(None, [job.spec.auto_reason]), *caveats]
    if split.preprocessors:
        notes.append(f"Input: {split.describe()}.")
    if job.is_ensemble:
        names = ", ".join(member.name for member in job.members)
        notes.append(f"Each rank trains a member of an ensemble: {names}. Progress is the first's.")
    factors = [member.spec.task().learning_rate_factor() for member in job.members]
    if set(factors) != {1}:
        each = " / ".join(f"{factor:.3g}" for factor in factors)
        notes.append(f"To suit the compressor, the learning rate is multiplied by {each}.")
    if job.spec.precision == "fp16" and job.spec.model in job.spec.code:
        notes.append(
            'fp16 turns loss scaling on. The types are up to model_fn: params["precision"].'
        )
    elif job.spec.precision == "fp16" and not has_gpu():
        notes.append(
            "There is no GPU, so fp16 rounds values through float16 and computes in float32."
        )
    for note in notes:
        console.say(note)
    return notes


def _run(
    job: Job, data: Data, split: Split, request: TrainRequest, console: Console, record: RunRecord
) -> Optional[TrainingSummary]:
    """Trains, or on a preprocessing rank serves batches and returns None."""
    spec, rank = job.spec, Group.of_all_ranks().rank
    options = FeedOptions(_QUEUED_BATCHES, log_dir=job.directory / f"rank_{rank}")
    feed = Feed(open_input(spec, data, split, spec.epochs, console.on_skip), split, options)
    if not feed.computes:
        distributor.serve_all()
        return None
    member = job.members[rank if job.is_ensemble else 0]
    if job.is_ensemble:
        member.directory.mkdir(parents=True, exist_ok=True)
        member.spec.save(member.directory)
        member.spec.task(trains=False).keep(data.examples, member.directory)
    console.ranks = split.shards
    hooks: List[LoopHook] = [console, record]
    scores = bool(spec.evaluations or spec.patience)
    if scores:
        hooks.append(evaluate.ScoringHook(member, data, console))
    hooks.append(_ResizingHook(request.schedule, split.ranks))
    plan = loop.TrainingPlan(
        member.directory,
        epochs=spec.epochs,
        checkpoint_every=spec.checkpoint_every,
        init_from=Path(spec.init_from) if spec.init_from else None,
        trace_file=member.directory / stored.TRACE if request.profile else None,
        scores_checkpoints=scores,
        checkpoint_seconds=request.checkpoint_seconds,
    )
    context = loop.Context(Group(), member.spec.chosen_kernels())
    with leaving.noting_sigterm():
        trained = loop.train(member.spec.task(), data.examples, feed, context, plan, hooks)
    if not split.preprocessors:  # Those must stay until the job ends, or Horovod ends with them.
        allgather_value(Group.of_compute_ranks(), None)
        feed.close()
    return trained


class _ResizingHook(LoopHook):
    """Interrupts the job at the step from which `--schedule` wants another number of ranks."""

    def __init__(self, stages: size_schedule.Stages, ranks: int) -> None:
        self._stages, self._ranks = stages, ranks

    def ending_at(self, step: int) -> Optional[Ending]:
        wanted = size_schedule.size_at(self._stages, step)
        return None if wanted in (None, self._ranks) else Ending.INTERRUPTED


def _conclude(
    job: Job,
    data: Data,
    split: Split,
    trained: TrainingSummary,
    request: TrainRequest,
    notes: List[str],
    console: Console,
) -> None:
    computing = Group.of_compute_ranks()
    if any(allgather_value(computing, leaving.is_asked_to_stop())):
        console.log(f"Stopped by SIGTERM. Step {trained.steps} is saved.")
        leaving.exit_after_stop(trained.steps, speaks=computing.rank == 0)
    if trained.ending is Ending.INTERRUPTED:
        ranks = size_schedule.size_at(request.schedule, trained.steps) or split.ranks
        console.say(f"Step {trained.steps} is saved, and --schedule has {ranks} rank(s) go on.")
        leaving.ask_for_size(ranks, str(trained.steps))
        return
    why = _describe_ending(job, trained)
    if why:
        console.say(why)
    member = job.members[computing.rank if job.is_ensemble else 0]
    mine = results.of_training(trained, member, split, request.emulated_link)
    by_rank = allgather_value(computing, mine)
    with directory.with_weights(job.directory, trained.steps) as readable:
        if not job.is_ensemble:
            job = job._replace(members=[member._replace(weights=readable)])
        evaluate.publish(job, by_rank[: len(job.members)], data, job.directory, notes, console)


def _describe_ending(job: Job, trained: TrainingSummary) -> Optional[str]:
    spec, step = job.spec, trained.steps
    if trained.ending is Ending.OUT_OF_PATIENCE:
        return (
            f"Stopped at step {step}, since {spec.patience} evaluation(s) in a row did not beat "
            "the best. A larger --patience goes on."
        )
    if trained.ending is Ending.HOOK_STOPPED:
        return f"A hook of the model stopped the job at step {step}."
    if trained.ending is Ending.INPUT_ENDED and not spec.epochs:
        return (
            f"input_fn's data ended at step {step} of {spec.params['steps']}. For more steps, "
            "call .repeat() in TRAIN mode, or give --epochs."
        )
    if trained.first_step and step == trained.first_step:
        subject = "The first member" if job.is_ensemble else "The job"
        flag = "--epochs" if spec.epochs else "--steps"
        return f"{subject} is already at step {step}; a larger {flag} goes on."
    return None
