"""What each rank of `train` runs."""

import contextlib
import time
from pathlib import Path
from typing import Iterator, List, Optional, Tuple

from gradwire.checkpoints.store import Store
from gradwire.cli import evaluation, job_flags, results, tuning_job
from gradwire.cli.console import Console
from gradwire.cli.opening import Job, job_of, open_training_data
from gradwire.collectives.group import Group
from gradwire.collectives.host import gather_once
from gradwire.errors import UsageError
from gradwire.estimators import ensemble, training
from gradwire.estimators import settings as job_settings
from gradwire.estimators.ensemble import Ensemble
from gradwire.estimators.sessions import session_config
from gradwire.estimators.settings import Request, Settings
from gradwire.estimators.task import TaskData
from gradwire.files import file_lock
from gradwire.models.devices import has_gpu
from gradwire.pipelines import courier
from gradwire.pipelines.feed import Feed, FeedOptions
from gradwire.pipelines.schedule import Order, steps_per_epoch
from gradwire.pipelines.split import Split

# The ranks of a job that was just killed take a moment to go.
_LOCK_SECONDS = 10


def train(request: Request, console: Console) -> None:
    model_dir, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    earlier = ensemble.load(model_dir)
    folders = [model_dir] if earlier is None else earlier.directories(model_dir)
    has_checkpoint = any(Store(one).steps() or Store(one).plain_checkpoint() for one in folders)
    is_resumed = has_checkpoint and (model_dir / job_settings.FILE_NAME).exists()
    saved = job_settings.load(model_dir) if is_resumed else None
    earlier = earlier if has_checkpoint else None
    settings, data = open_training_data(job_settings.resolve(request, saved), console)
    if saved is not None:
        job_settings.refuse_contradictions(saved, settings, model_dir)
    if earlier is not None:
        swept = earlier.swept and [earlier.swept, earlier.values]
        request = {**request, "delivery": request["delivery"] or "replicate"}
        request = {**request, "sweep": request["sweep"] or swept}

    def checked(split: Split) -> Tuple[Split, Optional[Ensemble]]:
        steps_per_epoch(len(data.training), settings.params["batch_size"], split.shards)
        plan = _ensemble_for(request, split, settings)
        if has_checkpoint and plan != earlier:
            raise UsageError(
                f"{model_dir} holds {_describe(earlier)}, not {_describe(plan)}. Choose another "
                "--model-dir."
            )
        return split, plan

    def tuned() -> Split:
        members = earlier.members if earlier else request["sweep"] and len(request["sweep"][1])
        return tuning_job.split_for_training(
            request, settings, data, has_checkpoint, members, console
        )

    # What cannot work is refused before the folder is made.
    is_auto = request["preprocessors"] == job_flags.AUTO
    given = None if is_auto else checked(job_flags.split_from(request, everyone.size))
    with _owning(model_dir, everyone):
        split, plan = given or checked(tuned())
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
        init_from = request["init_from"] and Path(request["init_from"]).expanduser()
        _run(job, data, split, init_from, console)


def _run(
    job: Job, data: TaskData, split: Split, init_from: Optional[Path], console: Console
) -> None:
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
        courier.serve_all()
        return
    model = job.members[rank if job.is_ensemble else 0]
    if job.is_ensemble:
        model.directory.mkdir(parents=True, exist_ok=True)
        model.settings.save(model.directory)
    console.ranks = split.shards
    trained = training.train(
        model.settings.task(), feed, model.settings, model.directory, init_from, console.on_step
    )
    if trained.first_step and trained.steps == trained.first_step:
        subject = "The first member" if job.is_ensemble else "The job"
        console.say(f"{subject} is already at step {trained.steps}; a larger --steps goes on.")
    mine = results.of_training(trained, model.directory, split)
    by_rank = gather_once(Group.of_compute_ranks(), mine, session_config())
    evaluation.publish(job, by_rank[: len(job.members)], data, job.directory, notes, console)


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
    notes = []
    if split.preprocessors:
        notes.append(f"Input: {split.describe()}.")
    if job.is_ensemble:
        names = ", ".join(member.name for member in job.members)
        notes.append(f"Each rank trains a member of an ensemble: {names}. Progress is the first's.")
    if job.settings.precision == "fp16" and not has_gpu():
        notes.append(
            "There is no GPU, so fp16 rounds values through float16 and computes in float32."
        )
    return notes


class _Taken(Exception):
    pass


@contextlib.contextmanager
def _owning(model_dir: Path, everyone: Group) -> Iterator[None]:
    """Keeps other jobs out. It starts once every rank has read what the folder held."""

    def refuse() -> None:
        raise _Taken

    gather_once(everyone, None, session_config())
    with contextlib.ExitStack() as stack:
        deadline = time.monotonic() + _LOCK_SECONDS
        while everyone.rank == 0:
            with contextlib.suppress(_Taken):
                stack.enter_context(file_lock(model_dir / "lock", refuse))
                break
            if time.monotonic() > deadline:
                raise UsageError(
                    f"Another job is training in {model_dir}. Use another --model-dir."
                )
            time.sleep(0.2)
        gather_once(everyone, None, session_config())
        yield
