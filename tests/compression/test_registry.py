"""`grace_from_params`, and what the constructors refuse."""

import copy
import subprocess
import sys
import warnings

import horovod.tensorflow as horovod
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import (
    Allgather,
    Allreduce,
    Compressor,
    EFSignSGDCompressor,
    EFSignSGDMemory,
    FP16Compressor,
    ResidualMemory,
    TopKCompressor,
    grace_from_params,
    registry,
)
from gradwire.errors import GradwireWarning, UsageError
from tests.graph_helpers import topk
from tests.ranks import CHECKOUT


def parts(grc):
    return [type(part).__name__ for part in (grc.compressor, grc.memory, grc)]


@pytest.mark.parametrize(
    "params, expected",
    [
        ({}, ["NoneCompressor", "NoneMemory", "Allreduce"]),
        ({"compressor": "dgc"}, ["DgcCompressor", "DgcMemory", "Allgather"]),
        ({"compressor": "efsignsgd"}, ["EFSignSGDCompressor", "EFSignSGDMemory", "Allgather"]),
        ({"compressor": "randomk"}, ["RandomKCompressor", "ResidualMemory", "Allreduce"]),
        ({"compressor": "inceptionnc"}, ["INCEPTIONNCompressor", "ResidualMemory", "Allgather"]),
        ({"compressor": "fp16"}, ["FP16Compressor", "NoneMemory", "Allreduce"]),
        ({"compressor": "topk"}, ["TopKCompressor", "ResidualMemory", "Allgather"]),
        ({"compressor": "TopK", "memory": "none"}, ["TopKCompressor", "NoneMemory", "Allgather"]),
        ({"communicator": "allgather", "epochs": 3}, ["NoneCompressor", "NoneMemory", "Allgather"]),
    ],
)
def test_a_part_that_is_left_out_suits_the_compressor(params, expected):
    assert parts(grace_from_params({**params, "compress_ratio": 0.1})) == expected


@pytest.mark.parametrize(
    "params, message",
    [
        ({"compressor": "onebit", "communicator": "allreduce"}, "Use Allgather.*'allgather'"),
        ({"compressor": "top-k"}, "Did you mean topk"),
        ({"memory": "momentum"}, "no memory 'momentum'.*none, residual"),
        ({"compressor": "topk", "compress_ratio": 0}, "compress_ratio is 0; .* at most 1"),
        ({"compressor": "topk", "compress_ratio": 10}, "compress_ratio is 10"),
        ({"compressor": "topk", "compress_ratio": float("nan")}, "compress_ratio is nan"),
        ({"compressor": "topk", "compress_ratio": "0.1"}, "compress_ratio is '0.1'"),
        ({"memory": "residual", "memory_beta": 1.5}, "beta is 1.5"),
        ({"compressor": "qsgd", "quantum_num": 2**15}, "quantum_num is 32768; .* 1 to 32767"),
        ({"compressor": "sketch", "quantiles": 1}, "quantiles is 1"),
        ({"dense_names": "bias("}, "dense_names has 'bias.', no regular expression"),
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


def test_the_defaults_are_those_of_the_latest_grace_and_the_ratio_warns_once():
    registry._warn_of_default_ratio.cache_clear()
    with pytest.warns(GradwireWarning, match="0.3, as in the latest GRACE.*0.01") as warned:
        made = {name: grace_from_params({"compressor": name}) for name in registry.COMPRESSORS}
    assert len([each for each in warned if each.category is GradwireWarning]) == 1
    for name, argument, value in [
        *[(name, "compress_ratio", 0.3) for name in ("adaq", "dgc", "randomk", "topk")],
        *[("qsgd", "quantum_num", 127), ("efsignsgd", "lr", 0.1), ("signum", "momentum", 0.9)],
        *[("sketch", "quantiles", 64), ("threshold", "threshold", 0.01)],
        *[("inceptionn", "error_bound", 2e-10), ("powersgd", "momentum_factor", 0.9)],
    ]:
        assert getattr(made[name].compressor, argument) == value
    assert (made["dgc"].memory.momentum, made["dgc"].memory.gradient_clipping) == (0.9, False)


def test_a_constructor_fills_in_the_memory_and_refuses_two_learning_rates():
    assert Allgather(EFSignSGDCompressor(0.5)).memory.lr == 0.5
    with pytest.raises(UsageError, match=r"Use EFSignSGDMemory\(0.5\)"):
        Allgather(EFSignSGDCompressor(0.5), EFSignSGDMemory(0.1))


def test_a_scripts_other_settings_change_nothing():
    others = {"gamma": 0.1, "beta": 0.5, "seed": 7, "warmup_steps": 1000}
    grc = grace_from_params({"compressor": "randomk", "compress_ratio": 0.1, **others})
    assert (grc.memory.beta, grc.memory.gamma) == (1, 1)
    assert (grc.compressor.seed, grc.compressor.ratio_warmup_steps) == (0, 0)


def test_parts_may_be_changed_until_the_graph_is_built():
    grc = Allgather(EFSignSGDCompressor(0.5))
    grc.compressor.lr = grc.memory.lr = 0.25
    with tf.Graph().as_default(), tf.Session() as session:
        assert session.run(grc.step([3.0, -1.0], "w")).tolist() == [2, -2]
        grc.compressor = TopKCompressor()
        with pytest.raises(UsageError, match="does not work with EFSignSGDMemory"):
            grc.step([3.0, -1.0], "v")


class Rounded(Compressor):
    usual_memory = "residual"

    def __init__(self, digits, compress_ratio=0.5, beta=3, *args, **kwargs):
        super().__init__()
        self.settings = digits, compress_ratio, beta


def test_a_users_class_stands_where_a_name_does():
    choice = registry.complete({"compressor": Rounded, "digits": 2})
    assert choice == {
        **{"compressor": Rounded, "memory": "residual", "communicator": "allgather"},
        **{"digits": 2, "compress_ratio": 0.5, "beta": 3, "memory_beta": 1, "memory_gamma": 1},
        **{"dense_steps": 0, "dense_below": 0, "dense_names": ""},
    }
    registry._warn_of_default_ratio.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradwireWarning)
        grc = grace_from_params({"compressor": Rounded, "digits": 2})
    assert parts(grc) == ["Rounded", "ResidualMemory", "Allgather"]
    assert grc.compressor.settings == (2, 0.5, 3)
    with pytest.raises(UsageError, match="Rounded needs a value for digits"):
        registry.complete({"compressor": Rounded})
    with pytest.raises(UsageError, match="dict must subclass"):
        registry.complete({"compressor": dict})


def test_a_users_class_is_summed_only_if_its_payload_is_known_to_add_up():
    def way(base, **members):
        return registry.complete({"compressor": type("Mine", (base,), members)})["communicator"]

    assert way(Compressor) == way(FP16Compressor, compress=lambda *_: None) == "allgather"
    assert way(FP16Compressor) == "allreduce"


def test_the_catalog_needs_no_stack():
    code = "from gradwire.compression import catalog; print(*catalog.MEMORIES)"
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=CHECKOUT)
    assert printed.decode().split() == list(registry.MEMORIES)
