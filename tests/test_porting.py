"""Every row of the porting table, on real ranks."""

import argparse
import importlib
import re
import shlex

import pytest
import tensorflow.compat.v1 as tf

import gradwire.keras
import gradwire.tensorflow as hvd
from gradwire import compression, kungfu, pipelines
from gradwire.cli import main
from gradwire.jobs import size_schedule
from tests.ranks import CHECKOUT

ROWS = [
    tuple((re.findall("`(.*?)`", cell) or [""])[0] for cell in line.split("|")[1:3])
    for line in (CHECKOUT / "docs" / "porting.md").read_text().splitlines()
    if line.startswith("| ") and line.split("|")[2].strip().startswith("`")
]
COMMANDS = {old: new for old, new in ROWS if new.startswith("gradwire ")}
ALIASES = {old: new for old, new in ROWS if old.startswith("grace_dl.")}
CALLS = [new for old, new in ROWS if old not in COMMANDS and "add_process_set" not in new]


def parsed(command):
    _, name, *words = shlex.split(command)
    parser = argparse.ArgumentParser()
    main.COMMANDS[name].add_arguments(parser)
    return parser.parse_args(words)


def test_the_commands_mean_what_kungfus_do():
    launcher, by_size, by_steps = map(parsed, COMMANDS.values())
    assert (launcher.np, launcher.hosts, launcher.program) == (4, "a:2,b:2", ["script.py"])
    sizes = [size_schedule.size_at(by_size.schedule, step) for step in range(10)]
    assert sizes == [2] * 3 + [4] * 5 + [1] * 2
    sizes = [size_schedule.size_at(by_steps.schedule, step) for step in range(by_steps.steps)]
    assert sizes == [2] * 3 + [4] * 3


def check_graces_names():
    """The import patches Horovod, so tests/frontends/grace_script.py calls this."""
    assert len(ALIASES) == 7
    for old, new in ALIASES.items():
        module, _, name = old.rpartition(".")
        found = getattr(importlib.import_module(module), name)
        assert found is eval(new, {"compression": compression}), old


@pytest.mark.ranks(3)
def test_every_call_works_and_groups_reach_only_their_members():
    group = hvd.add_process_set([1, 2])
    names = {"gradwire": gradwire, "hvd": hvd, "group": group, "kungfu": kungfu}
    names.update(compression=compression, pipelines=pipelines)
    values = {}
    for call in CALLS:
        if re.search(r"\bgroup\b", call) and not group.included():
            continue
        with tf.Graph().as_default(), tf.Session() as session:
            names["tensor"] = tf.constant([float(hvd.rank())])
            names["opt"] = tf.train.GradientDescentOptimizer(1)
            names["grc"] = compression.Allgather(compression.TopKCompressor(1))
            value = eval(call, names)
            if isinstance(value, tf.train.Optimizer):
                weight = tf.Variable([0.0])
                train = value.minimize(names["tensor"] * weight, tf.train.create_global_step())
                session.run(tf.global_variables_initializer())
                if call.startswith("kungfu"):
                    session.run(value.distributed_initializer())
                session.run(train)
                value = weight
            values[call] = session.run(value) if tf.is_tensor(value) else value
    kungfu.run_barrier()
    hvd.remove_process_set(group)

    assert values["kungfu.SynchronousSGDOptimizer(opt)"] == [-1]
    assert values["hvd.DistributedOptimizer(opt, grace=grc)"] == [-1]
    assert values["kungfu.SyncModelAveragingSGDOptimizer(opt)"] == [-hvd.rank()]
    if hvd.rank() > 0:
        assert (values["group.rank()"], values["group.size()"]) == (hvd.rank() - 1, 2)
        assert values["hvd.allreduce(tensor, process_set=group)"] == [1.5]
        assert values["hvd.allgather(tensor, process_set=group)"].tolist() == [1, 2]
        assert values["hvd.broadcast(tensor, group.ranks[0], process_set=group)"] == [1]
        assert values["hvd.DistributedOptimizer(opt, process_set=group, grace=grc)"] == [-1.5]
