"""`grace_from_params`, and what the constructors refuse."""

import copy

import horovod.tensorflow as horovod
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import (
    Allgather,
    Allreduce,
    ResidualMemory,
    TopKCompressor,
    grace_from_params,
)
from gradwire.errors import UsageError
from tests.graph_helpers import topk


def parts(grc):
    return [type(part).__name__ for part in (grc.compressor, grc.memory, grc)]


@pytest.mark.parametrize(
    "params, expected",
    [
        ({}, ["NoneCompressor", "NoneMemory", "Allreduce"]),
        ({"compressor": "fp16"}, ["FP16Compressor", "NoneMemory", "Allreduce"]),
        ({"compressor": "topk"}, ["TopKCompressor", "ResidualMemory", "Allgather"]),
        ({"compressor": "TopK", "memory": "none"}, ["TopKCompressor", "NoneMemory", "Allgather"]),
        ({"communicator": "allgather", "epochs": 3}, ["NoneCompressor", "NoneMemory", "Allgather"]),
    ],
)
def test_a_part_that_is_left_out_suits_the_compressor(params, expected):
    assert parts(grace_from_params(params)) == expected


@pytest.mark.parametrize(
    "params, message",
    [
        ({"compressor": "topk", "communicator": "allreduce"}, "Use Allgather.*'allgather'"),
        ({"compressor": "top-k"}, "Did you mean 'topk'"),
        ({"memory": "momentum"}, "no memory 'momentum'.*none, residual"),
        ({"compressor": "topk", "compress_ratio": 0}, "compress_ratio is 0; .* at most 1"),
        ({"compressor": "topk", "compress_ratio": 10}, "compress_ratio is 10"),
        ({"compressor": "topk", "compress_ratio": float("nan")}, "compress_ratio is nan"),
        ({"compressor": "topk", "compress_ratio": "0.1"}, "compress_ratio is '0.1'"),
        ({"memory": "residual", "beta": 1.5}, "beta is 1.5"),
        ({"world_size": 0}, "world_size is 0"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(params, message):
    with pytest.raises(UsageError, match=message):
        grace_from_params(params)


def test_an_unknown_name_is_also_the_error_that_grace_raises():
    with pytest.raises(NotImplementedError):
        grace_from_params({"compressor": "zip"})


def test_mixed_up_arguments_are_refused():
    with pytest.raises(TypeError, match="a Compressor and then a Memory"):
        Allgather(ResidualMemory(), TopKCompressor())
    with pytest.raises(TypeError, match="as instances"):
        Allreduce(TopKCompressor)
    with pytest.raises(TypeError, match="takes a communicator"):
        hvd.DistributedOptimizer(tf.train.AdamOptimizer(), grace=TopKCompressor())
    with pytest.raises(UsageError, match="Average or op=hvd.Sum"):
        hvd.DistributedOptimizer(tf.train.AdamOptimizer(), op=hvd.Adasum, grace=topk())


def test_a_tensor_past_the_limit_is_refused_when_the_graph_is_built():
    with tf.Graph().as_default(), pytest.raises(UsageError, match="limit is 2,147,483,647"):
        topk().step(tf.placeholder(tf.float32, [2**16, 2**15]), "table")


def test_step_works_in_a_lone_process_and_on_a_copy():
    grc = topk(0.5)
    with tf.Graph().as_default(), tf.Session() as session:
        results = [each.step([3.0, 2.0], "w") for each in (grc, copy.deepcopy(grc))]
        assert [value.tolist() for value in session.run(results)] == [[3, 0], [3, 0]]


def test_a_rank_that_has_not_called_init_is_told_to(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with tf.Graph().as_default(), pytest.raises(UsageError, match=r"call hvd.init\(\)"):
        topk().step([1.0], "w")


def test_the_module_has_all_of_horovod_and_changes_none_of_it():
    assert {name for name in dir(horovod) if name[0] != "_"} <= set(dir(hvd))
    assert hvd.allgather is horovod.allgather and hvd.Compression is horovod.Compression
    assert type(hvd.DistributedOptimizer(tf.train.AdamOptimizer())).__module__ == horovod.__name__
