"""What each rank of `train` runs."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, Callable, List, Optional, Tuple

from gradwire.checkpoints.resizing import check_size
from gradwire.cli import job_flags
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.estimators.loop import training
from gradwire.estimators.task import TaskData
from gradwire.files import user_path
from gradwire.jobs import directory as job_folder
from gradwire.jobs import ensemble, results, size_schedule
from gradwire.jobs import evaluate as evaluation
from gradwire.jobs import spec as job_settings
from gradwire.jobs import tune as tuning_job
from gradwire.jobs.console import Console
from gradwire.jobs.ensemble import Ensemble
from gradwire.jobs.opening import Job, job_of, open_training_data
from gradwire.jobs.spec import Request, Settings
from gradwire.models.devices import has_gpu
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order, steps_per_epoch
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Feed, FeedOptions
from gradwire.runtime import leaving


def train(
    request: Request, console: Console, on_accepted: Optional[Callable[[Settings], None]] = None
) -> None:
    """`on_accepted` is for a comparison, whose flags say all that there is to say about a new job.

    Rank 0 calls it once the job has passed its checks, and before its folder is made.
    """
    model_dir, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    claim = job_folder.Claim(model_dir)
    has_checkpoint, saved, earlier = job_folder.read_earlier(model_dir)
    if not has_checkpoint:
        saved = job_settings.as_recipe(saved, request) if saved and not on_accepted else None
        earlier = earlier if saved and request["delivery"] != "shard" else None
        if saved:
            console.say(f"Settings: those in {model_dir / job_settings.FILE_NAME}, and the flags")
    settings, data = open_training_data(job_settings.resolve(request, saved), console)
    _require_same_data(data, everyone)
    if has_checkpoint and saved is not None:
        job_settings.refuse_contradictions(saved, settings, model_dir)
    if earlier is not None:
        swept = earlier.swept and [earlier.swept, earlier.values]
        request = {**request, "delivery": request["delivery"] or "replicate"}
        request = {**request, "sweep": request["sweep"] or swept}

    def checked(split: Split) -> Tuple[Split, Optional[Ensemble]]:
        steps_per_epoch(len(data.training), settings.params["batch_size"], split.shards)
        plan = _ensemble_for(request, split, settings)
        if plan is not None and request["evaluations"]:
            raise UsageError("--evaluations is for a single model, not for an ensemble.")
        if has_checkpoint and plan != earlier:
            raise UsageError(
                f"{model_dir} holds {_describe(earlier)}, not {_describe(plan)}. Choose another "
                "--model-dir."
            )
        return split, plan

    def tuned() -> Split:
        members = len(request["sweep"][1]) if request["sweep"] else None
        members = earlier.members if earlier and has_checkpoint else members
        return tuning_job.split_for_training(
            request, settings, data, has_checkpoint, members, console
        )

    # What cannot work is refused before the folder is made.
    is_auto = request["preprocessors"] == job_flags.AUTO
    given = None if is_auto else checked(job_flags.split_from(request, everyone.size))
    for step, ranks in request["schedule"] or ():
        asker = f"--schedule {ranks}@step{step}"
        check_size(ranks, asker)
        try:
            checked(job_flags.split_from(request, ranks))
        except UsageError as error:
            raise UsageError(f"{asker}: {error}") from None
    if on_accepted and everyone.rank == 0:
        on_accepted(settings)
    claim.take()
    allgather_value(everyone, None)
    first_split = given[0] if given else Split(everyone.size)
    settings = tuning_job.with_compressor_chosen(settings, data, first_split, console)
    split, plan = given or checked(tuned())
    if plan is not None:
        job_folder.require_shared(model_dir)
    settings = _saving_to_evaluate(settings, request["evaluations"], data, split)
    if everyone.rank == 0:
        settings.save(model_dir)
        _save_plan(plan, model_dir)
    job = job_of(settings, model_dir, plan)
    graces = [member.settings.grace for member in job.members]
    parts = dict.fromkeys(f"memory {one['memory']}, {one['communicator']}" for one in graces)
    console.say(
        f"{'Resuming' if has_checkpoint else 'Training'} {settings.model} on "
        f"{split.compute_ranks} rank(s) with {results.describe_compressions(job)} "
        f"({' / '.join(parts)}), in {model_dir}"
    )
    _run(job, data, split, request, console)


def _run(job: Job, data: TaskData, split: Split, request: Request, console: Console) -> None:
    settings, rank = job.settings, Group.of_all_ranks().rank
    notes = _notes(job, split)
    for note in notes:
        console.say(note)
    options = FeedOptions(
        on_skip=console.on_skip if settings.on_bad_record == "skip" else None,
        log_dir=job.directory / f"rank_{rank}",
    )
    feed = Feed(data.training, Order(settings.seed, settings.params["batch_size"]), split, options)
    if not feed.computes:
        distributor.serve_all()
        return
    model = job.members[rank if job.is_ensemble else 0]
    if job.is_ensemble:
        model.directory.mkdir(parents=True, exist_ok=True)
        model.settings.save(model.directory)
    console.ranks = split.shards
    stages = request["schedule"] or ()
    init_from = request["init_from"] and user_path(request["init_from"])
    pause = functools.partial(size_schedule.end_of_size, stages, ranks=split.ranks)
    task = model.settings.task()
    evaluate = None
    if request["evaluations"]:
        evaluate = functools.partial(evaluation.during_training, task, data, job.directory, console)
    with leaving.noting_sigterm():
        trained = training.train(
            task, feed, model.settings, model.directory, init_from, console.on_step, pause, evaluate
        )
        if any(_from_compute_ranks(leaving.is_asked_to_stop())):
            leaving.exit_after_stop(trained.steps, speaks=rank == 0)
    if not trained.is_finished:
        ranks = size_schedule.size_at(stages, trained.steps) or split.ranks
        console.say(f"Step {trained.steps} is saved, and --schedule has {ranks} rank(s) go on.")
        leaving.ask_for_size(ranks, str(trained.steps))
        return
    if trained.first_step and trained.steps == trained.first_step:
        subject = "The first member" if job.is_ensemble else "The job"
        console.say(f"{subject} is already at step {trained.steps}; a larger --steps goes on.")
    by_rank = _from_compute_ranks(results.of_training(trained, model, split))
    with job_folder.with_weights(job.directory, trained.steps) as readable:
        job = job if job.is_ensemble else job_of(settings, readable, None)
        evaluation.publish(job, by_rank[: len(job.members)], data, job.directory, notes, console)


def _saving_to_evaluate(
    settings: Settings, evaluations: Optional[int], data: TaskData, split: Split
) -> Settings:
    """Spaces the checkpoints evenly, since it is they that are scored."""
    if not evaluations:
        return settings
    per_epoch = steps_per_epoch(len(data.training), settings.params["batch_size"], split.shards)
    steps = settings.epochs * per_epoch if settings.epochs else settings.params["steps"]
    return dataclasses.replace(settings, checkpoint_every=max(1, math.ceil(steps / evaluations)))


def _from_compute_ranks(value: Any) -> List[Any]:
    return allgather_value(Group.of_compute_ranks(), value)


def _require_same_data(data: TaskData, everyone: Group) -> None:
    """Hosts that share no file system each have a copy."""
    copies = allgather_value(everyone, [data.fingerprint, data.description])
    for rank, (fingerprint, description) in enumerate(copies):
        if fingerprint != copies[0][0]:
            raise UsageError(
                f"Rank {rank} finds other data ({description}) than rank 0 ({copies[0][1]}). "
                "Every host needs the same files at the same path."
            )


def _ensemble_for(request: Request, split: Split, settings: Settings) -> Optional[Ensemble]:
    if not split.is_ensemble:
        return None
    plan = Ensemble(split.compute_ranks, *(request["sweep"] or ()))
    plan.check(settings)
    return plan


def _save_plan(plan: Optional[Ensemble], model_dir: Path) -> None:
    if plan is not None:
        plan.save(model_dir)
    elif (model_dir / ensemble.FILE_NAME).exists():  # Left by a job that never saved anything.
        (model_dir / ensemble.FILE_NAME).unlink()


def _describe(plan: Optional[Ensemble]) -> str:
    return "a single model" if plan is None else plan.describe()


def _notes(job: Job, split: Split) -> List[str]:
    notes = [job.settings.auto_reason] if job.settings.auto_reason else []
    if split.preprocessors:
        notes.append(f"Input: {split.describe()}.")
    if job.is_ensemble:
        names = ", ".join(member.name for member in job.members)
        notes.append(f"Each rank trains a member of an ensemble: {names}. Progress is the first's.")
    factors = [member.settings.learning_rate_factor() for member in job.members]
    if set(factors) != {1}:
        each = " / ".join(f"{factor:.3g}" for factor in factors)
        notes.append(f"To suit the compressor, the learning rate is multiplied by {each}.")
    if job.settings.precision == "fp16" and not has_gpu():
        notes.append(
            "There is no GPU, so fp16 rounds values through float16 and computes in float32."
        )
    return notes
