"""Writes what a job has found: result.json, report.html and the closing lines."""

from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from gradwire.cc_ops import kernel_choice
from gradwire.collectives.group import Group
from gradwire.compression.planning.costs import latency_seconds
from gradwire.compression.planning.probes import measure_round_trip
from gradwire.errors import warn
from gradwire.files import write_csv
from gradwire.graphs import has_gpu
from gradwire.jobs import record, stored
from gradwire.jobs.console import Console, bytes_saved
from gradwire.jobs.data import Data, describe_choices
from gradwire.jobs.job import Job, Member
from gradwire.jobs.spec import JobSpec
from gradwire.jobs.stored import Result
from gradwire.ownership import require_own
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import uses_network
from gradwire.report import write_report
from gradwire.report.numbers import format_bytes, format_seconds
from gradwire.stack.onednn import onednn_prefix
from gradwire.training.history import Goal, History, merge
from gradwire.training.hooks import Ending
from gradwire.training.loop import TrainingSummary
from gradwire.training.task import Evaluation, Metrics
from gradwire.tune.advice import StepSettings, input_advice, step_advice

_MOST_LEADING = 6


class EvaluationResult(NamedTuple):
    step: int
    metrics: Metrics
    shown: Evaluation
    skipped: Sequence[str]
    """One message for each bad held-out record that was left out."""


class MemberResult(NamedTuple):
    training: Result
    evaluated: EvaluationResult
    is_own: bool
    """Whether the data, the settings and the step are those that training ended with."""
    is_new: bool
    """Whether training has just ended, as opposed to a later `evaluate`."""


def leading(spec: JobSpec, metrics: Metrics) -> Metrics:
    """The metrics that are printed and kept in the history."""
    goal, named = Goal.of(spec.task_class.METRICS), list(spec.task_class.METRICS)
    if named and goal.metric not in metrics:
        warn(
            f"METRICS names {goal.metric}, but the evaluation gives only {', '.join(metrics)}. So "
            "no checkpoint is the best, and --patience stops nothing."
        )
    if goal.metric not in named or goal.metric not in metrics:
        named = [*[name for name in metrics if name != "loss"][: _MOST_LEADING - 1], "loss"]
    return {name: metrics[name] for name in named if name in metrics}


def of_split(split: Split) -> Result:
    return {
        "pipeline": split.arrangement,
        "preprocessors": split.preprocessors,
        "also_compute": split.also_compute,
        "delivery": split.delivery,
    }


def of_training(
    trained: TrainingSummary, member: Member, split: Split, link: Dict[str, float]
) -> Result:
    """All compute ranks call it."""
    ranks, model_dir = split.compute_ranks, member.directory
    latency = _latency_seconds(member.spec, trained, split)
    result: Result = {
        "steps": trained.steps,
        "epochs": member.spec.epochs,
        "skipped_steps": trained.skipped_steps,
        "dropped_examples": trained.dropped_examples,
        "ranks": ranks,
        "weights_sha256": trained.weights_sha256,
    }
    if trained.own_grace:
        result["own_grace"] = result["compressor"] = trained.own_grace
    if trained.models_apart is not None:
        result["models_apart"] = trained.models_apart
    if trained.ending is not Ending.FINISHED:
        result["ending"] = trained.ending.name.lower()
    factor = member.spec.task().learning_rate_factor()
    if factor != 1:
        result["learning_rate_factor"] = factor
    # Only this run's steps: earlier ones may have had another rank count.
    points = History(model_dir, trained.steps).points
    ran = [point for point in points if point.step > trained.first_step]
    if not ran:
        earlier = of_earlier_training(model_dir, trained.steps)
        earlier.pop("ending", None)
        return {**earlier, **result, "ranks": earlier.get("ranks", ranks)}
    total = merge(ran)
    return {
        **result,
        **of_split(split),
        "skipped_in_training": trained.skipped_records,
        "skipped_examples": trained.skipped_examples,
        "skipped_share": trained.skipped_examples / max(1, trained.read_examples),
        "input_wait_share": trained.input_wait_share,
        "input_advice": input_advice(trained.input_wait_share, split),
        "step_seconds": trained.step_seconds,
        "step_breakdown": trained.step_breakdown,
        "step_advice": step_advice(
            trained.step_breakdown, _timed_settings(member.spec, trained, latency)
        ),
        "kernels": member.spec.kernels,
        **link,
        **({"layers": [layer._asdict() for layer in trained.layers]} if trained.layers else {}),
        "examples_per_second": total.examples_per_second,
        "bytes_per_step": round(total.sent),
        "dense_bytes_per_step": round(total.dense),
        "received_bytes_per_step": round(total.received),
        "bytes_saved": bytes_saved(total, split.shards),
    }


def _latency_seconds(spec: JobSpec, trained: TrainingSummary, split: Split) -> float:
    """What a mean step waits for the network's round trips, if a delay would hide it."""
    if spec.sync == "pair" or split.shards == 1 or not uses_network():
        return 0.0
    round_trip = measure_round_trip(Group.of_compute_ranks())
    # A model's own communicator is taken for the quickest.
    way = "allgather" if trained.own_grace else spec.grace["communicator"]
    seconds = latency_seconds(way, round_trip, split.shards, spec.grace["compressor"])
    every, delay = spec.sync_params.get("sync_every", 1), spec.sync_params.get("sync_delay", 0)
    if spec.sync == "updates":  # Its sums travel as messages too.
        seconds = max(0, round_trip / 2 - delay * trained.step_breakdown.get("compute", 0))
    return float(seconds / max(every, delay))


def _timed_settings(spec: JobSpec, trained: TrainingSummary, latency: float) -> StepSettings:
    is_stock = spec.kernels == kernel_choice.STOCK
    return StepSettings(
        trained.own_grace or spec.grace["compressor"],
        spec.sync,
        is_stock and not has_gpu() and onednn_prefix() is not None,
        not (is_stock or has_gpu()) and spec.precision == "fp32" and kernel_choice.has_bfloat16(),
        latency,
        bool(spec.sync_params.get("sync_delay")) and uses_network(),
    )


def of_earlier_training(model_dir: Path, step: int) -> Result:
    """The saved result, if it is about the weights of `step`."""
    result = stored.read_result(model_dir)
    return result if result.get("steps") == step else {"steps": step}


def of_ensemble(
    job: Job, trainings: Sequence[Result], evaluated: Sequence[EvaluationResult]
) -> Result:
    """The figures of the first member's training, and a list of all the members."""
    members = [
        {"name": member.name, **training, "metrics": scores.metrics}
        for member, training, scores in zip(job.members, trainings, evaluated)
    ]
    digests = [digest for one in trainings for digest in one.get("weights_sha256", ())]
    first = {key: value for key, value in trainings[0].items() if key != "name"}
    return {**first, "weights_sha256": digests, "members": members}


def publish(
    outcome: MemberResult, job: Job, data: Data, out: Path, notes: List[str], console: Console
) -> None:
    spec, training, evaluated = job.spec, outcome.training, outcome.evaluated
    goal, headline = Goal.of(spec.task_class.METRICS), leading(spec, evaluated.metrics)
    history = History(job.members[0].directory, evaluated.step)
    if outcome.is_own:
        history.add_evaluation(evaluated.step, headline)
    if outcome.is_new and not job.is_ensemble:
        history.save()
    skipped = [*data.skipped, *evaluated.skipped]
    result = {
        "model": spec.model,
        "compressor": spec.grace["compressor"],
        **({"auto_reason": spec.auto_reason} if spec.auto_reason else {}),
        **{key: value for key, value in training.items() if key not in ("model", "best")},
        "data": data.description,
        "skipped_records": len(skipped) + training.get("skipped_in_training", 0),
        "metrics": evaluated.metrics,
    }
    best = history.best(goal) if outcome.is_own and len(history.evaluations) > 1 else None
    if best and not job.is_ensemble:
        result["best"] = {"step": best.step, "metrics": best.metrics}
    scored = {**_members(result, goal.metric), **_summary(result, goal.metric)}
    summary = {**scored, **_costs(result)}
    interruptions = record.interruptions(job.directory)
    if interruptions:
        lost = sum(each.get("seconds") or 0 for each in interruptions)
        summary["Interruptions"] = f"{len(interruptions)}, which cost {lost:,.0f} s"
    advice = [result["input_advice"]] if result.get("input_advice") else []
    shown = evaluated.shown
    advice += [shown.advice] if shown.advice else []
    compression = result.get("own_grace") or job.describe_compression()
    title = f"{spec.title} with {compression}"
    is_voted = spec.task_class.defines("evaluate")
    if job.is_ensemble:
        title += f": the {'majority vote' if is_voted else 'mean'} of {len(job.members)}"
    if outcome.is_new and (result.get("bytes_saved") or 0) < -0.001:
        console.warn(f"{compression} moved more bytes than a dense allreduce would have.")
    suffix = (" of the vote" if is_voted else ", the members' mean") * job.is_ensemble
    rows = {**shown.summary, **{name + suffix: format_metric(headline[name]) for name in headline}}
    # After `evaluate`, the ranks and times of training would be taken for its own.
    rows.update(summary if outcome.is_new else scored)
    files = {Path(name).stem.replace("_", " ").capitalize(): out / name for name in shown.tables}
    files.update(Results=out / stored.RESULT, Report=out / stored.REPORT)
    with console.table_after(rows, **files):
        # A task's own tables have no mark, but they come with a result.
        require_own(out, [stored.REPORT, *({} if stored.read_result(out) else shown.tables)])
        for member, own in zip(job.members, result.get("members", ())):
            stored.write_result(out / member.directory.name, {"model": spec.model, **own})
        stored.write_result(out, result)
        for name, table in shown.tables.items():
            write_csv(out / name, table)
        write_report(
            out / stored.REPORT,
            title=title,
            notes=[data.description, *notes, *advice, *skipped],
            summary=summary,
            metrics=evaluated.metrics,
            headline=list(headline),
            curves=_curves(history, next(iter(headline), goal.metric)),
            pictures=shown.pictures,
            lead=shown.summary,
            charts=shown.charts,
            titles=spec.task_class.TITLES,
            choices=describe_choices(spec),
            settings=spec.flat(),
            layers=result.get("layers", ()),
            step_breakdown=result.get("step_breakdown") or {},
            step_advice=result.get("step_advice"),
            interruptions=interruptions,
        )
    if outcome.is_new:
        for text in advice:
            console.say(f"\n{text}")


def _curves(history: History, metric: str) -> Dict[str, Any]:
    scores = [(each.step, each.metrics.get(metric)) for each in history.evaluations]
    title = "Held-out loss" if metric == "loss" else metric
    return {
        **({title: scores} if len(scores) > 1 else {}),
        "Loss": [(point.step, point.loss) for point in history.points],
        "Examples per second": [(each.step, each.examples_per_second) for each in history.points],
    }


def _members(result: Result, metric: str) -> Dict[str, str]:
    return {
        f"Member {number}, {one['name']}": f"{metric} {format_metric(one['metrics'].get(metric))}"
        for number, one in enumerate(result.get("members", ()))
    }


def _summary(result: Result, metric: str) -> Dict[str, str]:
    rows = {"Steps": f"{result['steps']:,}"}
    if "best" in result:
        step, score = result["best"]["step"], format_metric(result["best"]["metrics"][metric])
        rows["Best checkpoint"] = f"step {step:,}, {metric} {score}"
    if result.get("skipped_steps"):
        rows["Skipped on overflow"] = f"{result['skipped_steps']:,}"
    if "models_apart" in result:
        rows["Ranks' models"] = f"{result['models_apart']:.2%} apart; their mean is scored"
    if result["skipped_records"]:
        rows["Skipped records"] = f"{result['skipped_records']:,}"
    if result.get("skipped_examples"):
        count, share = result["skipped_examples"], result["skipped_share"]
        rows["Skipped in training"] = f"{count:,} example(s), {share:.2%} of those read"
    return rows


def _costs(result: Result) -> Dict[str, str]:
    """The rows on the time and the bytes of the latest run of training."""
    if "bytes_per_step" not in result:
        return {}
    sent, dense = result["bytes_per_step"], result["dense_bytes_per_step"]
    rows = {"Ranks": str(result["ranks"])}
    if describe_emulated_link(result):
        rows["Emulated link"] = describe_emulated_link(result)
    rows["Median step"] = format_seconds(result["step_seconds"])
    phases = result.get("step_breakdown") or {}
    if phases:
        shares = {name: seconds / sum(phases.values()) for name, seconds in phases.items()}
        rows["Its time"] = ", ".join(
            f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005
        )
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


def describe_emulated_link(result: Result) -> str:
    forms = {"link_mbits": "{:g} Mb/s", "link_delay_ms": "a round trip of {:g} ms"}
    return " and ".join(form.format(result[key]) for key, form in forms.items() if key in result)


def format_metric(value: Optional[float]) -> str:
    return "undefined" if value is None else f"{value:.4f}"
