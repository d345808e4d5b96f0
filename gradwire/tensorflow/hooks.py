"""Horovod's start-up hook, which also keeps a compressed job's ranks together."""

from typing import Optional

import horovod.tensorflow as horovod
import tensorflow.compat.v1 as tf

from gradwire.checkpoints.session_guards import AllRanksHook, refuse_second_session
from gradwire.collectives import roles
from gradwire.collectives.stop_vote import StopVote
from gradwire.graphs import per_graph
from gradwire.rank_state import rank_state


class BroadcastGlobalVariablesHook(AllRanksHook, horovod.BroadcastGlobalVariablesHook):
    """Copies the root rank's global variables to all ranks when the session starts.

    In a graph that uses `grace=`, it also ends the training loop on all ranks at one step when any
    rank leaves it, whether its data has run out or it has decided to stop.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        AllRanksHook.__init__(self)
        # Horovod's own looks its class up by name, and after `drop_in` would call itself again.
        self.root_rank, self.device, self.bcast_op = root_rank, device, None

    def begin(self) -> None:
        roles.refuse_in_ensemble("BroadcastGlobalVariablesHook")
        super().begin()
        self._state = rank_state()
        self._has_broadcast = self._state.hold_input()
        self._vote: Optional[StopVote] = None
        self._has_session = self._is_restored = False
        self._state.after_restore.append(lambda _: setattr(self, "_is_restored", True))
        if self._state.tensor_names:
            self._vote = per_graph(StopVote)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        refuse_second_session(self._has_session and roles.size() > 1)
        self._has_session = True
        # Under model averaging, `RankCheckpointHook` has just given each rank its own variables.
        if not (self._state.may_differ and self._is_restored):
            super().after_create_session(session, coord)
            self._state.announce_restore(session)
        self._has_broadcast.set()
        if self._vote is not None:
            self._vote.start(session)

    def end(self, session: tf.Session) -> None:
        if self._vote is not None:
            self._vote.finish(session)
