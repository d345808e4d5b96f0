"""Where a training step's time goes, from traces of a few of the job's own steps."""

import collections
import copy
import json
import os
import re
import statistics
from pathlib import Path
from typing import Any, Counter, Dict, List, NamedTuple, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.files import write_text
from gradwire.graphs import downstream
from gradwire.runtime.leaving import RESTART_CAUSE

PHASES = ("input", "compute", "encode", "wire", "decode", "waiting")

# Where ops of two kinds are under way, the moment counts for the first of these.
_PRECEDENCE = ("compute", "encode", "decode", "input", "exchange")

_FIRST_STEP, _WINDOWS, _STEPS_BETWEEN, _FEWEST_STEPS, _MOST_STEPS = 3, 3, 200, 10, 50

_BY_TYPE = {
    "input": re.compile("QueueDequeue|IteratorGetNext"),
    "exchange": re.compile("Horovod(All|Grouped|Broadcast|Reducescatter)|GradwireAll"),
    "encode": re.compile("Gradwire(Encode|LowRankProject|LowRankRefine|ReduceSlices)"),
    "decode": re.compile("Gradwire(Decode|LowRankExpand|MoveAnchors|Arrive|Correct|Gauge)"),
}
# The name scopes of an exchange, which hold the ops of a compressor that is written in Python.
_EXCHANGE_SCOPE = re.compile(r"(^|/)gradwire(_\d+|_\w+_[0-9a-f]{12}(_\d+)?)?/")


class Span(NamedTuple):
    start: int
    """In microseconds since 1970, like `end`."""
    end: int
    phase: str
    name: str
    thread: int


class StepProfile:
    """`exchange_every` is the number of steps from one exchange to the next."""

    def __init__(self, graph: tf.Graph, exchange_every: int = 1) -> None:
        self._graph = graph
        self._window = min(_MOST_STEPS, -(-_FEWEST_STEPS // exchange_every) * exchange_every)
        # Each costs as much as a dozen steps, which a job that fails often would pay each time.
        self._windows = 1 if RESTART_CAUSE in os.environ else _WINDOWS
        self._traces: List[tf.RunMetadata] = []
        self._traced_seconds: List[float] = []
        self._plain_seconds: List[float] = []
        """Of as many steps after each window, which show what the tracing has cost."""

    def run_arguments(self, steps_taken: int, options: tf.RunOptions) -> Dict[str, Any]:
        """For `Session.run`. Empty if the step is not traced."""
        if self._windows_since_start(steps_taken) != 0:
            return {}
        own = copy.copy(options)
        own.trace_level = tf.RunOptions.SOFTWARE_TRACE
        return {"options": own, "run_metadata": tf.RunMetadata()}

    def add(self, steps_taken: int, run_arguments: Dict[str, Any], seconds: float) -> None:
        if "run_metadata" in run_arguments:
            self._traces.append(run_arguments["run_metadata"])
            self._traced_seconds.append(seconds)
        elif self._windows_since_start(steps_taken) == 1:
            self._plain_seconds.append(seconds)

    def _windows_since_start(self, steps_taken: int) -> Optional[int]:
        turn, place = divmod(steps_taken - _FIRST_STEP, _STEPS_BETWEEN)
        return place // self._window if 0 <= turn < self._windows else None

    def conclude(self, group: Group, trace_file: Optional[Path]) -> Dict[str, float]:
        """The mean seconds of each phase, over the traced steps and the ranks. All call it."""
        phase_of = _phases_in(self._graph)
        if trace_file is not None:
            shown = self._traces[: self._window]
            mine = [span for trace in shown for span in _spans_in(trace, phase_of)]
            by_rank = allgather_value(group, mine)
            if group.rank == 0 and shown:
                _write_trace(trace_file, by_rank)
        # During the first window, the input's queues are still filling.
        first = self._window if len(self._plain_seconds) > self._window else 0
        traced, plain = self._traced_seconds[first:], self._plain_seconds[first:]
        cost = max(0, statistics.median(traced) - statistics.median(plain)) if plain else 0
        steps = (_spans_in(trace, phase_of) for trace in self._traces[first:])
        phases = list(map(seconds_by_phase, steps, traced))
        for each in phases:
            each["compute"] = max(0, each["compute"] - cost)
        return breakdown(allgather_value(group, phases))


def seconds_by_phase(spans: Sequence[Span], step_seconds: float) -> Dict[str, float]:
    """The time between ops counts as computing."""
    edges = sorted(
        edge for span in spans for edge in ((span.start, 1, span.phase), (span.end, -1, span.phase))
    )
    running: Counter[str] = collections.Counter()
    seconds = dict.fromkeys(_PRECEDENCE, 0.0)
    for (moment, change, phase), (following, _, _) in zip(edges, edges[1:]):
        running[phase] += change
        leading = next((each for each in _PRECEDENCE if running[each] > 0), "compute")
        seconds[leading] += (following - moment) / 1e6
    seconds["compute"] += max(0.0, step_seconds - sum(seconds.values()))
    return seconds


def breakdown(by_rank: Sequence[Sequence[Dict[str, float]]]) -> Dict[str, float]:
    """The rank that comes last to an exchange waits for nobody, so its time there is the wire's."""
    steps = []
    for ranks in zip(*by_rank):
        mean = {phase: statistics.mean(rank[phase] for rank in ranks) for phase in _PRECEDENCE}
        wire = min(rank["exchange"] for rank in ranks)
        steps.append({**mean, "wire": wire, "waiting": mean["exchange"] - wire})
    return {phase: statistics.mean(step[phase] for step in steps) for phase in PHASES if steps}


def _phases_in(graph: tf.Graph) -> Dict[str, str]:
    """By a node's name."""
    ops, phases = graph.get_operations(), {}
    for op in ops:
        typed = (phase for phase, types in _BY_TYPE.items() if types.match(op.type))
        is_pair = op.type == "PyFunc" and op.name.rpartition("/")[2].startswith("gradwire_")
        phases[op.name] = next(typed, "exchange" if is_pair else "compute")
    inside = [op for op in ops if _EXCHANGE_SCOPE.search(op.name)]
    received = downstream(op for op in inside if phases[op.name] == "exchange")
    for op in inside:
        if phases[op.name] == "compute":
            phases[op.name] = "decode" if op in received else "encode"
    return phases


def _spans_in(trace: tf.RunMetadata, phase_of: Dict[str, str]) -> List[Span]:
    return [
        Span(
            node.all_start_micros,
            node.all_start_micros + node.all_end_rel_micros,
            phase_of.get(node.node_name, "compute"),  # TensorFlow adds and renames nodes.
            node.timeline_label.partition("(")[0] or node.node_name,
            node.thread_id,
        )
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
    ]


def _write_trace(path: Path, by_rank: Sequence[Sequence[Span]]) -> None:
    """In Chrome's trace format. Ops that wait overlap others, so each gets a lane of its own."""
    events: List[Dict[str, Any]] = []
    zero = min((span.start for spans in by_rank for span in spans), default=0)
    for rank, spans in enumerate(by_rank):
        lanes: Dict[str, int] = {}
        threads: Dict[int, int] = {}
        for span in spans:
            node, _, kind = span.name.partition(" = ")
            lane = f"thread {threads.setdefault(span.thread, len(threads))}"
            lane = f"{span.phase}: {node}" if span.phase in ("input", "exchange") else lane
            event = {"ph": "X", "name": kind or node, "cat": span.phase, "args": {"node": node}}
            place = {"pid": rank, "tid": lanes.setdefault(lane, len(lanes))}
            events.append({**event, **place, "ts": span.start - zero, "dur": span.end - span.start})
        names = [("process_name", 0, f"rank {rank}")]
        names += [("thread_name", number, lane) for lane, number in lanes.items()]
        events += [
            {"ph": "M", "name": kind, "pid": rank, "tid": number, "args": {"name": name}}
            for kind, number, name in names
        ]
    write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
