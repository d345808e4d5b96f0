"""Writes what a job has found: result.json, report.html and the closing lines."""

import functools
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

from gradwire.estimators.loop.history import History, merge
from gradwire.estimators.loop.inference import Evaluated
from gradwire.estimators.loop.training import Trained
from gradwire.estimators.task import TaskData
from gradwire.files import MalformedFile, read_stored, write_stored
from gradwire.jobs.console import Console, bytes_saved
from gradwire.jobs.opening import Job, Model
from gradwire.jobs.spec import Settings
from gradwire.pipelines.layout import Split
from gradwire.report import write_report
from gradwire.report.numbers import format_bytes, format_seconds
from gradwire.tune.advice import input_advice

FILE_NAME = "result.json"
FORMAT_VERSION = 1

Result = Dict[str, Any]


def of_split(split: Split) -> Result:
    return {
        "pipeline": split.arrangement,
        "preprocessors": split.preprocessors,
        "also_compute": split.also_compute,
        "delivery": split.delivery,
    }


def of_training(trained: Trained, model: Model, split: Split) -> Result:
    ranks, model_dir = split.compute_ranks, model.directory
    result = {
        "steps": trained.steps,
        "epochs": model.settings.epochs,
        "skipped_steps": trained.skipped_steps,
        "dropped_examples": trained.dropped_examples,
        "ranks": ranks,
        "weights_sha256": trained.weights_sha256,
    }
    # Only this run's steps: earlier ones may have had another rank count.
    points = History(model_dir, trained.steps).points
    ran = [point for point in points if point.step > trained.first_step]
    if not ran:
        earlier = of_earlier_training(model_dir, trained.steps)
        return {**earlier, **result, "ranks": earlier.get("ranks", ranks)}
    total = merge(ran)
    return {
        **result,
        **of_split(split),
        "skipped_in_training": trained.skipped_records,
        "skipped_examples": trained.skipped_examples,
        "skipped_share": trained.skipped_examples / trained.read_examples,
        "input_wait_share": trained.input_wait_share,
        "input_advice": input_advice(trained.input_wait_share, split),
        "step_seconds": trained.step_seconds,
        "examples_per_second": total.examples_per_second,
        "bytes_per_step": round(total.sent),
        "dense_bytes_per_step": round(total.dense),
        "received_bytes_per_step": round(total.received),
        "bytes_saved": bytes_saved(total, split.shards),
    }


def read(model_dir: Path) -> Result:
    """Empty if there is none, or a garbled one, since an evaluation makes it anew."""
    try:
        return read_stored(model_dir / FILE_NAME, FORMAT_VERSION) or {}
    except MalformedFile:
        return {}


def of_earlier_training(model_dir: Path, step: int) -> Result:
    """The saved result, if it is about the weights of `step`."""
    result = read(model_dir)
    return result if result.get("steps") == step else {"steps": step}


def of_ensemble(job: Job, trainings: Sequence[Result], evaluated: Sequence[Evaluated]) -> Result:
    """The figures of the first member's training, and a list of all the members."""
    members = [
        {"name": model.name, **training, "metrics": scores.metrics}
        for model, training, scores in zip(job.members, trainings, evaluated)
    ]
    digests = [digest for one in trainings for digest in one.get("weights_sha256", ())]
    first = {key: value for key, value in trainings[0].items() if key != "name"}
    return {**first, "weights_sha256": digests, "members": members}


def publish(
    training: Result,
    evaluated: Evaluated,
    job: Job,
    data: TaskData,
    out: Path,
    notes: List[str],
    console: Console,
    is_own: bool,
) -> None:
    settings, task = job.settings, job.settings.task()
    factor = settings.learning_rate_factor()
    skipped = [*data.skipped, *evaluated.skipped]
    result = {
        "model": settings.model,
        "compressor": settings.grace["compressor"],
        **({"auto_reason": settings.auto_reason} if settings.auto_reason else {}),
        **({"learning_rate_factor": factor} if factor != 1 else {}),
        **training,
        "data": data.description,
        "skipped_records": len(skipped) + training.get("skipped_in_training", 0),
        "metrics": evaluated.metrics,
    }
    leading = [name for name in task.headline if name in evaluated.metrics]
    history = History(job.members[0].directory, evaluated.step)
    if is_own:
        history.add_evaluation(evaluated.step, evaluated.metrics)
    points = history.points
    summary = {**_members(result, task.headline[0]), **_summary(result)}
    advice = [result["input_advice"]] if result.get("input_advice") else []
    write_page = functools.partial(
        write_report,
        out / "report.html",
        title=f"{settings.model} with {describe_compressions(job)}"
        + f": the majority vote of {len(job.members)}" * job.is_ensemble,
        notes=[data.description, *notes, *advice, *skipped],
        summary=summary,
        metrics=evaluated.metrics,
        headline=leading,
        curves={
            **_quality_curve(history, task.headline[0]),
            "Loss": [(point.step, point.loss) for point in points],
            "Examples per second": [(point.step, point.examples_per_second) for point in points],
        },
        pictures=evaluated.pictures,
        settings=settings.flat(),
    )
    if (result.get("bytes_saved") or 0) < -0.001:
        console.warn(
            f"{describe_compression(settings)} moved more bytes than a dense allreduce would have."
        )
    headline = {
        f"{name} of the vote" if job.is_ensemble else name: format_metric(evaluated.metrics[name])
        for name in leading
    }
    rows = {**headline, **summary}
    with console.table_after(rows, Results=out / FILE_NAME, Report=out / "report.html"):
        for model, member in zip(job.members, result.get("members", ())):
            write(out / model.directory.name, {"model": settings.model, **member})
        write(out, result)
        write_page()
    for text in advice:
        console.say(f"\n{text}")


def describe_compression(settings: Settings) -> str:
    grace = dict(settings.grace)
    name = grace.pop("compressor")
    ratio = f" at {grace['compress_ratio']:g}" if "compress_ratio" in grace else ""
    return "no compression" if name == "none" else f"{name}{ratio}"


def describe_compressions(job: Job) -> str:
    """Names each setting once, where the members of an ensemble have several."""
    return " / ".join(dict.fromkeys(describe_compression(one.settings) for one in job.members))


def write(out: Path, result: Result) -> None:
    read(out)  # Refuses to replace a later release's.
    out.mkdir(parents=True, exist_ok=True)
    write_stored(out / FILE_NAME, FORMAT_VERSION, result)


def _quality_curve(history: History, metric: str) -> Dict[str, Any]:
    points = [(each.step, each.metrics.get(metric)) for each in history.evaluations]
    return {metric: points} if len(points) > 1 else {}


def _members(result: Result, metric: str) -> Dict[str, str]:
    return {
        f"Member {number}, {one['name']}": f"{metric} {format_metric(one['metrics'][metric])}"
        for number, one in enumerate(result.get("members", ()))
    }


def _summary(result: Result) -> Dict[str, str]:
    rows = {"Steps": f"{result['steps']:,}"}
    if result.get("skipped_steps"):
        rows["Skipped on overflow"] = f"{result['skipped_steps']:,}"
    if result["skipped_records"]:
        rows["Skipped records"] = f"{result['skipped_records']:,}"
    if result.get("skipped_examples"):
        count, share = result["skipped_examples"], result["skipped_share"]
        rows["Skipped in training"] = f"{count:,} example(s), {share:.2%} of those read"
    if "bytes_per_step" not in result:
        return rows
    sent, dense = result["bytes_per_step"], result["dense_bytes_per_step"]
    rows["Ranks"] = str(result["ranks"])
    rows["Median step"] = format_seconds(result["step_seconds"])
    if result.get("input_wait_share") is not None:
        rows["Waited for input"] = f"{result['input_wait_share']:.1%} of the time"
    if result.get("delivery") == "replicate":
        return rows
    # Under model averaging, a run may end before its next exchange.
    factor = f" ({dense / sent:.1f}x)" if sent else ""
    rows["Payload per step"] = f"{format_bytes(sent)} of {format_bytes(dense)}{factor}"
    if result["bytes_saved"] is not None:
        rows["Bytes saved"] = f"{round(result['bytes_saved'], 4) + 0:.1%}"
    return rows


def format_metric(value: Optional[float]) -> str:
    return "undefined" if value is None else f"{value:.4f}"
