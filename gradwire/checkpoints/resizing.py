"""Changes the number of ranks of a user's own job, by a checkpoint and a new start."""

import glob
import operator
import os
from typing import Union

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.collectives import roles
from gradwire.errors import UsageError, warn
from gradwire.runtime import leaving
from gradwire.runtime.placement import ALONE, find_placement


def resize_cluster(checkpoint: object, new_size: Union[int, tf.Tensor]) -> Union[bool, tf.Tensor]:
    """Has `gradwire launch` start the script again on `new_size` ranks, once it has ended.

    Every compute rank calls it after the same step. `RankCheckpointHook` then ends the training
    loop and saves, so that the new ranks go on from there.

    Args:
        checkpoint: any text, which the new ranks get from `get_init_checkpoint`.
        new_size: the number of ranks in all, preprocessors included.

    Returns:
        Whether this rank goes on: true only if the size is already `new_size`. Given a tensor for
        either argument, it returns an op that does all this when it is run.
    """
    if not (tf.is_tensor(checkpoint) or tf.is_tensor(new_size)):
        return _resize(checkpoint, new_size)
    goes_on = tf.py_func(_resize, [checkpoint, new_size], tf.bool, name="resize_cluster")
    return tf.reshape(goes_on, [])


def get_init_checkpoint() -> str:
    """The `checkpoint` of the latest `resize_cluster`, or "" before the first."""
    return os.environ.get(leaving.INIT_CHECKPOINT, "")


def check_size(ranks: int, asker: str) -> None:
    most = leaving.most_ranks()
    if most is None:
        raise UsageError(
            f"{asker} needs gradwire's own launcher, which starts the ranks anew. Leave mpirun, "
            "horovodrun or srun out, and use --np and --hosts."
        )
    if ranks < 1:
        raise UsageError(f"{asker} asks for {ranks} ranks; a job needs at least 1.")
    if ranks > most:
        raise UsageError(f"{asker} asks for {ranks} ranks, and the hosts have {most} slots.")


def _resize(checkpoint: object, new_size: int) -> bool:
    ranks, place = operator.index(new_size), find_placement() or ALONE
    if ranks == max(place.size, roles.world_size()):
        return True
    check_size(ranks, "resize_cluster")
    text = os.fsdecode(checkpoint) if isinstance(checkpoint, bytes) else str(checkpoint)
    is_saved = Checkpointer.has_been_used or (text and glob.glob(f"{glob.escape(text)}*"))
    if not is_saved and place.rank == 0:
        warn(
            "resize_cluster starts all ranks anew, and this job has no RankCheckpointHook. Its "
            "variables are lost unless it saves and restores them itself.",
            stacklevel=3,
        )
    leaving.ask_for_size(ranks, text)
    return False
