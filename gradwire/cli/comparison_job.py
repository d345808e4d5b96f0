"""What each rank of `compare` runs: one compressor's job, and then the table of all so far."""

import functools
import socket
from pathlib import Path
from typing import List, Optional, Tuple

from gradwire.cli import comparison_flags, comparison_requests, job_flags, results, training_job
from gradwire.cli.compressor_lists import Entry
from gradwire.cli.console import Console
from gradwire.collectives.group import Group
from gradwire.collectives.host import gather_once
from gradwire.compression import registry
from gradwire.errors import UsageError
from gradwire.estimators import settings as job_settings
from gradwire.estimators.history import History
from gradwire.estimators.sessions import session_config
from gradwire.estimators.settings import Request
from gradwire.report import comparison
from gradwire.report.comparison import Run


def take_turn(request: Request, console: Console) -> None:
    out, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    if (out / job_settings.FILE_NAME).exists():
        raise UsageError(f"{out} holds a model. Give compare another folder.")
    saved, cluster, hosts = _survey(request, everyone)
    if saved is not None:
        request = comparison_flags.continued(request, saved, cluster)
    request = comparison_requests.with_change_step(request)
    entries = [Entry(*fields) for fields in request["compressors"]]
    # A setting that cannot work is refused now, and not after the runs before it.
    requests = comparison_requests.for_each(entries, request, saved["set"] if saved else ())
    turn = request["turn"]
    is_done = turn is None or (everyone.rank == 0 and _is_finished(requests[turn]))
    is_done = gather_once(everyone, is_done, session_config())[0]
    if turn is not None:
        state = " is finished." if is_done else ""
        console.say(f"\n[{turn + 1}/{len(entries)}] {entries[turn].name}{state}")
    if not is_done:
        remember = functools.partial(comparison_flags.save, out, request, cluster)
        training_job.train(requests[turn], console, on_accepted=remember)
    if everyone.rank > 0:
        return
    runs = [_run_of(entry, own, request["failed"]) for entry, own in zip(entries, requests)]
    settings = job_settings.resolve(requests[0], None)
    metric = settings.task().headline[0]
    notes = _notes(requests, hosts)
    comparison.write(out, f"Compressors for {settings.model}", notes, metric, runs)
    if turn in (None, len(entries) - 1):
        console.say(f"\n{comparison.as_text(metric, runs)}\n")
        console.say("\n".join(notes))
        console.table({"Table": out / comparison.TABLE_NAME, "Report": out / comparison.PAGE_NAME})


def _survey(request: Request, everyone: Group) -> Tuple[Optional[comparison_flags.Saved], str, int]:
    """The flags of the earlier runs, this job's ranks in words, and its number of hosts."""
    mine = comparison_flags.load(Path(request["model_dir"])) if everyone.rank == 0 else None
    names, saved = zip(*gather_once(everyone, [socket.gethostname(), mine], session_config()))
    hosts, split = len(set(names)), job_flags.split_from(request, everyone.size)
    cluster = f"{split.ranks} rank(s) of {hosts} host(s)"
    if split.preprocessors:
        cluster += f" ({split.describe()})"
    return saved[0], cluster, hosts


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
    if entry.name in failed or not _is_finished(request):
        state = "failed" if entry.name in failed else "unfinished"
        return Run(entry.name, state, history.evaluations)
    result = results.read(folder)
    history.add_evaluation(result["steps"], result["metrics"])
    setting = results.describe_compression(job_settings.load(folder))
    name = f"auto: {setting}" if entry.compressor == registry.AUTO else entry.name
    figures = (result.get(key) for key in ("step_seconds", "received_bytes_per_step"))
    return Run(name, "finished", history.evaluations, *figures)


def _notes(requests: List[Request], hosts: int) -> List[str]:
    found = (results.read(Path(request["model_dir"])).get("data") for request in requests)
    notes = [data for data in dict.fromkeys(found) if data]
    notes.append("Each row is one run from one seed. Time counts the training steps alone.")
    if hosts == 1:
        notes.append(
            "The ranks shared one host, so time shows what a compressor costs, not what it saves. "
            "With --hosts it shows both, and the estimate command predicts the saving."
        )
    return notes
