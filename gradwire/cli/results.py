"""Writes what a job has found: result.json, report.html and the closing lines."""

import json
from pathlib import Path
from typing import Any, Dict, List, Optional

from gradwire.cli.console import Console, bytes_saved, format_bytes
from gradwire.estimators.history import History, merge
from gradwire.estimators.inference import Evaluated
from gradwire.estimators.settings import Settings
from gradwire.estimators.task import Task, TaskData
from gradwire.estimators.training import Trained
from gradwire.files import write_text
from gradwire.report import write_report

FILE_NAME = "result.json"
FORMAT_VERSION = 1

Result = Dict[str, Any]


def of_training(trained: Trained, model_dir: Path, ranks: int) -> Result:
    result = {
        "steps": trained.steps,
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
        "step_seconds": trained.step_seconds,
        "examples_per_second": total.examples_per_second,
        "bytes_per_step": round(total.sent),
        "dense_bytes_per_step": round(total.dense),
        "received_bytes_per_step": round(total.received),
        "bytes_saved": bytes_saved(total, ranks),
    }


def of_earlier_training(model_dir: Path, step: int) -> Result:
    """The saved result, if it is about the weights of `step`."""
    try:
        result = dict(json.loads((model_dir / FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        result = {}
    return result if result.get("steps") == step else {"steps": step}


def publish(
    training: Result,
    evaluated: Evaluated,
    task: Task,
    data: TaskData,
    settings: Settings,
    model_dir: Path,
    out: Path,
    notes: List[str],
    console: Console,
) -> None:
    skipped = [*data.skipped, *evaluated.skipped]
    result = {
        "version": FORMAT_VERSION,
        "model": settings.model,
        "compressor": settings.grace["compressor"],
        **training,
        "data": data.description,
        "skipped_records": len(skipped),
        "metrics": evaluated.metrics,
    }
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / FILE_NAME, json.dumps(result, indent=2) + "\n")
    points = History(model_dir, evaluated.step).points
    summary = _summary(result)
    write_report(
        out / "report.html",
        title=f"{settings.model} with {describe_compression(settings)}",
        notes=[data.description, *notes, *skipped],
        summary=summary,
        metrics=evaluated.metrics,
        headline=task.headline,
        curves={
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
    headline = {name: _format_metric(evaluated.metrics[name]) for name in task.headline}
    rows = {**headline, **summary, "Results": out / FILE_NAME, "Report": out / "report.html"}
    console.say()
    for name, value in rows.items():
        console.say(f"{name:<{max(map(len, rows))}}  {value}")


def describe_compression(settings: Settings) -> str:
    grace = dict(settings.grace)
    name = grace.pop("compressor")
    ratio = f" at {grace['compress_ratio']:g}" if "compress_ratio" in grace else ""
    return "no compression" if name == "none" else f"{name}{ratio}"


def _summary(result: Result) -> Dict[str, str]:
    rows = {"Steps": f"{result['steps']:,}"}
    if result.get("skipped_steps"):
        rows["Skipped on overflow"] = f"{result['skipped_steps']:,}"
    if "bytes_per_step" not in result:
        return rows
    sent, dense = result["bytes_per_step"], result["dense_bytes_per_step"]
    rows["Ranks"] = str(result["ranks"])
    rows["Median step"] = f"{1000 * result['step_seconds']:.3g} ms"
    if result["step_seconds"] >= 0.9995:
        rows["Median step"] = f"{result['step_seconds']:.3g} s"
    rows["Payload per step"] = (
        f"{format_bytes(sent)} of {format_bytes(dense)} ({dense / sent:.1f}x)"
    )
    if result["bytes_saved"] is not None:
        rows["Bytes saved"] = f"{round(result['bytes_saved'], 4) + 0:.1%}"
    return rows


def _format_metric(value: Optional[float]) -> str:
    return "undefined" if value is None else f"{value:.4f}"
