"""What each rank of `compare` runs: one compressor's job, and then the table of all so far."""

import socket
from pathlib import Path
from typing import List, Optional, Tuple

from gradwire.checkpoints.store import Store
from gradwire.cli import job_flags
from gradwire.cli.compressor_lists import Entry
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.compression import registry
from gradwire.errors import UsageError
from gradwire.estimators.loop.history import History
from gradwire.jobs import comparison as comparison_flags
from gradwire.jobs import comparison_requests, results
from gradwire.jobs import directory as job_folder
from gradwire.jobs import spec as job_settings
from gradwire.jobs import train as training_job
from gradwire.jobs.console import Console
from gradwire.jobs.spec import Request, Settings
from gradwire.report import comparison
from gradwire.report.comparison import Run

_EVALUATIONS = 5


def take_turn(request: Request, console: Console) -> None:
    out, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    if (out / job_settings.FILE_NAME).exists():
        raise UsageError(f"{out} holds a model. Give compare another folder.")
    claim = job_folder.Claim(out)
    saved, cluster, hosts = _survey(request, everyone)
    # These are trained now. The table also has the rows of earlier commands.
    turns, turn = [Entry(*fields).name for fields in request["compressors"]], request["turn"]
    if saved is not None:
        if request["is_default"] and saved["compressors"] and turn == 0:
            names = ",".join(Entry(*fields).name for fields in saved["compressors"])
            raise UsageError(f"Only the first host sees {out}. Add --compressors {names}.")
        request = comparison_flags.continued(request, saved, cluster)
    request = {**request, "evaluations": request["evaluations"] or _EVALUATIONS}
    request = comparison_requests.with_change_step(request)
    entries = [Entry(*fields) for fields in request["compressors"]]
    # A setting that cannot work is refused now, and not after the runs before it.
    requests = comparison_requests.for_each(entries, request, saved["set"] if saved else ())

    def remember(settings: Settings) -> None:
        _require_same_data(settings, requests)
        claim.take()
        comparison_flags.save(out, request, cluster)

    if turn is not None:
        own = requests[[entry.name for entry in entries].index(turns[turn])]
        is_done = everyone.rank == 0 and _is_finished(own)
        is_done = allgather_value(everyone, is_done)[0]
        console.say(f"\n[{turn + 1}/{len(turns)}] {turns[turn]}{' is finished.' * is_done}")
        if not is_done:
            training_job.train(own, console, on_accepted=remember)
    if everyone.rank > 0:
        return
    runs = [_run_of(entry, own, request["failed"]) for entry, own in zip(entries, requests)]
    settings = job_settings.resolve(requests[0], None)
    metric = settings.task().headline[0]
    notes = _notes(requests, runs, hosts)
    is_last = turn in (None, len(turns) - 1)
    if is_last:
        console.say(f"\n{comparison.as_text(metric, runs)}\n")
        console.say("\n".join(notes))
    comparison.write(out, f"Compressors for {settings.model}", notes, metric, runs)
    if is_last:
        console.table({"Table": out / comparison.TABLE_NAME, "Report": out / comparison.PAGE_NAME})


def _require_same_data(settings: Settings, requests: List[Request]) -> None:
    for folder in (Path(request["model_dir"]) for request in requests):
        if Store(folder).steps():
            earlier = job_settings.load(folder).data_fingerprint
            if not job_settings.is_same_data(earlier, settings.data_fingerprint):
                raise UsageError(
                    f"{folder} was trained on other data, so the rows could not be compared. "
                    "Choose another --model-dir."
                )


def _survey(request: Request, everyone: Group) -> Tuple[Optional[comparison_flags.Saved], str, int]:
    """The flags of the earlier runs, this job's ranks in words, and its number of hosts."""
    mine = comparison_flags.load(Path(request["model_dir"])) if everyone.rank == 0 else None
    names, saved = zip(*allgather_value(everyone, [socket.gethostname(), mine]))
    hosts, split = len(set(names)), job_flags.split_from(request, everyone.size)
    cluster = f"{split.ranks} rank(s) of {hosts} host(s)"
    if split.preprocessors:
        cluster += f" ({split.describe()})"
    return saved[0] if comparison_flags.applies(request, saved[0]) else None, cluster, hosts


def _is_finished(request: Request) -> bool:
    """Whether the directory holds the result of just this request."""
    folder = Path(request["model_dir"])
    result = results.read(folder)
    if "metrics" not in result:
        return False
    saved = job_settings.load(folder)
    has_ended = result.get("steps", 0) >= saved.params["steps"]
    if saved.epochs:
        has_ended = result.get("epochs") == saved.epochs
    return has_ended and job_settings.resolve(request, saved) == saved


def _run_of(entry: Entry, request: Request, failed: List[str]) -> Run:
    folder = Path(request["model_dir"])
    history = History(folder, 2**63)
    # Only the saved settings say what `auto` has chosen.
    has_started = (folder / job_settings.FILE_NAME).exists()
    settings = job_settings.load(folder) if has_started else job_settings.resolve(request, None)
    factor = settings.learning_rate_factor()
    if entry.name in failed or not _is_finished(request):
        state = "failed" if entry.name in failed else "unfinished"
        return Run(entry.name, state, history.evaluations, learning_rate_factor=factor)
    result = results.read(folder)
    history.add_evaluation(result["steps"], result["metrics"])
    setting = results.describe_compression(settings)
    name = f"auto: {setting}" if entry.compressor == registry.AUTO else entry.name
    seconds, received = result.get("step_seconds"), result.get("received_bytes_per_step")
    return Run(name, "finished", history.evaluations, seconds, received, factor)


def _notes(requests: List[Request], runs: List[Run], hosts: int) -> List[str]:
    found = (results.read(Path(request["model_dir"])).get("data") for request in requests)
    notes = [data for data in dict.fromkeys(found) if data]
    notes.append("Each row is one run from one seed. Time counts the training steps alone.")
    scaled = [run for run in runs if run.learning_rate_factor != 1]
    if scaled:
        factors = ", ".join(f"{run.learning_rate_factor:.3g} for {run.name}" for run in scaled)
        notes.append(f"To suit the compressor, the learning rate is multiplied by {factors}.")
    if hosts == 1:
        notes.append(
            "The ranks shared one host, so time shows what a compressor costs, not what it saves. "
            "With --hosts it shows both, and the estimate command predicts the saving."
        )
    return notes
