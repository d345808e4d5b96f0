"""Collectives by messages, against NumPy."""

import queue
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.collectives import mailbox
from gradwire.collectives.group import Group
from gradwire.collectives.host import mean_of
from gradwire.collectives.wire import Wire
from gradwire.compression import grace_from_params
from gradwire.compression.engine import fused
from gradwire.launcher.stalls import StallLog
from gradwire.training.train_op import train_step
from tests.graph_helpers import (
    LinearLoss,
    assert_same_on_all_ranks,
    from_all_ranks,
    gradient,
    started_session,
    topk,
)

pytestmark = pytest.mark.ranks(2, 3)


def test_parts_of_any_length_arrive_whole_and_in_order(ranks):
    # Around the ends of the first piece and of the last small one, less both headers.
    lengths = [0, 1, *(pieces * 64512 - 26 + more for pieces in (1, 64) for more in (-1, 0, 1))]
    box, everyone = mailbox.current(), range(ranks)

    def content(rank, length):
        return np.random.RandomState([rank, length]).bytes(length)

    for length in lengths:
        box.put("parts", dict.fromkeys(everyone, content(box.rank, length)))
        box.flush()
    for length in lengths:
        for peer, part in box.expect(box.claim("parts", everyone)).result().items():
            assert part.content == content(peer, length)


def test_they_give_what_numpy_does(ranks):
    group = Group().by_messages()
    everyones = [gradient((7, 3), rank) for rank in range(ranks)]
    own, shares = tf.constant(everyones[group.rank]), np.arange(ranks)
    results = tf.Session().run(
        [
            group.allgather(own[: group.rank], "uneven"),
            group.sum(own, "sum"),
            group.sum(own[0, :1], "fewer_than_ranks"),
            group.broadcast(own, 1, "broadcast"),
            group.alltoall(tf.range(shares.sum()) + 10 * group.rank, shares, "alltoall"),
        ]
    )
    start = shares[: group.rank].sum()
    expected = [
        np.concatenate([each[:rank] for rank, each in enumerate(everyones)]),
        np.sum(everyones, 0),
        np.sum(everyones, 0)[0, :1],
        everyones[1],
        [10 * rank + start + at for rank in range(ranks) for at in range(group.rank)],
    ]
    for result, wanted in zip(results, expected):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)
    assert_same_on_all_ranks(results[:4])
    half, wide = mean_of(group, [np.float16([6e4]), np.array(1e-60 * group.rank)])
    assert half == np.float16(6e4) and wide == pytest.approx(1e-60 * (ranks - 1) / 2, 1e-9, 0)


def test_ranks_of_one_thread_may_reach_their_collectives_in_any_order():
    group, earlier, results = Group().by_messages(), [], {}
    for name in sorted("abc", reverse=group.rank == 0):
        with tf.control_dependencies(earlier):
            earlier = [tf.py_func(lambda name=name: time.sleep(0.01) or ord(name), [], tf.int64)]
        results[name] = group.sum(tf.reshape(earlier[0], []), name)
    config = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    assert tf.Session(config=config).run(results) == {
        name: group.size * ord(name) for name in "abc"
    }


@pytest.mark.parametrize(
    "settings, sending",
    [
        ({}, [1, 1, 1, 1]),
        ({"sync": "updates", "sync_every": 2}, [0, 1, 0, 1]),
        ({"sync": "updates", "sync_delay": 2, "loss_scale": 8.0}, [1, 1, 1, 1]),
    ],
)
@pytest.mark.ranks(3)
def test_a_step_sends_one_message_to_each_peer_or_none(settings, sending, ranks):
    model = LinearLoss([(900,), (800,), (700,), (5,)])
    grace = grace_from_params({"compressor": "topk+sign", "compress_ratio": 0.1})
    with mock.patch.object(fused, "BUCKET_ELEMENTS", 1000):
        step = train_step(tf.train.AdamOptimizer(), model.loss, {"grace": grace, **settings})
    assert not any("Horovod" in op.type for op in step.op.graph.get_operations())
    with started_session() as session:
        for number in range(2):
            session.run(step.op, model.feed(number))
        for number, count in enumerate(sending):
            with mock.patch.object(Wire, "send", autospec=True, side_effect=Wire.send) as send:
                session.run([step.op, step.loss], model.feed(number))
            peers = [rank for rank in range(ranks) if rank != hvd.rank()]
            assert sorted(call[0][1] for call in send.call_args_list) == peers * count
        from_all_ranks(None)


@pytest.mark.parametrize("exchange", ["gradients", "updates"])
def test_without_a_mailbox_horovod_gives_the_same_weights(exchange):
    def trained():
        with tf.Graph().as_default() as graph:
            model, optimizer = LinearLoss([(50,)]), tf.train.AdamOptimizer()
            optimizer = hvd.DistributedOptimizer(optimizer, grace=topk(), exchange=exchange)
            train, session = optimizer.minimize(model.loss), started_session()
            for step in range(3):
                session.run(train, model.feed(step))
            kinds = {op.type for op in graph.get_operations()}
            return session.run(model.variables[0]), "HorovodAllgather" in kinds

    by_messages, has_horovod = trained()
    with mock.patch.object(mailbox._Process, "mailbox", None):
        np.testing.assert_equal(trained(), (by_messages, not has_horovod))


def test_a_missing_message_is_reported_as_the_launcher_reads_it(ranks):
    box, log, said = mailbox.current(), StallLog(None), queue.Queue()
    with mock.patch.object(box, "_stall_seconds", 0.05), mock.patch.object(
        mailbox, "tell", said.put
    ):
        claim = box.expect(box.claim("late", [ranks - 1]))
        if claim.missing:
            log.sift(box.rank, f"{said.get(timeout=30)}\n".encode(), 0.0)
            assert log.most_missed() == (0, ranks - 1, "late")
        from_all_ranks(None)
        if box.rank == ranks - 1:
            box.put("late", dict.fromkeys(range(ranks), b""))
            box.flush()
        claim.result()
