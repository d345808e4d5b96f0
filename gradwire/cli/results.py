"""Writes what a job has found: result.json, report.html and the closing lines."""

import json
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

from gradwire.cli.console import Console, bytes_saved
from gradwire.cli.opening import Job, Model
from gradwire.estimators.history import History, merge
from gradwire.estimators.inference import Evaluated
from gradwire.estimators.settings import Settings
from gradwire.estimators.task import TaskData
from gradwire.estimators.training import Trained
from gradwire.files import write_text
from gradwire.pipelines.split import Split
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
    """Empty if there is none that can be read, since an evaluation makes it anew."""
    try:
        return dict(json.loads((model_dir / FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def of_earlier_training(model_dir: Path, step: int) -> Result:
    """The saved result, if it is about the weights of `step`."""
    result = read(model_dir)
    return result if result.get("steps") == step else {"steps": step}


def of_ensemble(
    job: Job, trainings: Sequence[Result], evaluated: Sequence[Evaluated], out: Path
) -> Result:
    """The figures of the first member's training, and a list of all the members."""
    members = [
        {"name": model.name, **training, "metrics": scores.metrics}
        for model, training, scores in zip(job.members, trainings, evaluated)
    ]
    for model, member in zip(job.members, members):
        _write(
            out / model.directory.name,
            {"version": FORMAT_VERSION, "model": job.settings.model, **member},
        )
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
) -> None:
    settings, task = job.settings, job.settings.task()
    skipped = [*data.skipped, *evaluated.skipped]
    result = {
        "version": FORMAT_VERSION,
        "model": settings.model,
        "compressor": settings.grace["compressor"],
        **({"auto_reason": settings.auto_reason} if settings.auto_reason else {}),
        **training,
        "data": data.description,
        "skipped_records": len(skipped) + training.get("skipped_in_training", 0),
        "metrics": evaluated.metrics,
    }
    _write(out, result)
    leading = [name for name in task.headline if name in evaluated.metrics]
    history = History(job.members[0].directory, evaluated.step)
    points = history.points
    summary = {**_members(result, task.headline[0]), **_summary(result)}
    advice = [result["input_advice"]] if result.get("input_advice") else []
    write_report(
        out / "report.html",
        title=f"{settings.model} with {describe_compressions(job)}"
        + f": the majority vote of {len(job.members)}" * job.is_ensemble,
        notes=[data.description, *notes, *advice, *skipped],
        summary=summary,
        metrics=evaluated.metrics,
        headline=leading,
        curves={
            **_quality_curve(history, evaluated, task.headline[0]),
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
    console.table(
        {**headline, **summary, "Results": out / FILE_NAME, "Report": out / "report.html"}
    )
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


def _write(out: Path, result: Result) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / FILE_NAME, json.dumps(result, indent=2) + "\n")


def _quality_curve(history: History, last: Evaluated, metric: str) -> Dict[str, Any]:
    history.add_evaluation(last.step, last.metrics)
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
