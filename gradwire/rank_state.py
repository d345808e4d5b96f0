"""What a graph keeps for one rank, beside the variables that all ranks hold alike.

Optimizers, exchanges and pipelines list their state here as they are built, because a user's script
passes nothing from them to its hooks. A checkpointer is then handed the whole.
"""

import collections
import threading
import weakref
from typing import Any, Callable, DefaultDict, Dict, List, NamedTuple, Optional, Sequence, Set

import tensorflow.compat.v1 as tf

from gradwire.graphs import per_graph

IN_FLIGHT = "in flight"
"""Ends the names of the state that only the same ranks, with the same delay, can go on from."""
STEPS = "steps"
"""Ends that of a count of steps, which all ranks must have alike to go on from their own state."""
CORRECTION = "correction"
"""Ends that of state which starts anew when the ranks go on from their mean."""


class Names:
    """Keeps apart the things that different owners give one name."""

    def __init__(self) -> None:
        self._owners: DefaultDict[str, List[object]] = collections.defaultdict(list)

    def __len__(self) -> int:
        return len(self._owners)

    def claim(self, owner: object, name: str) -> str:
        """`name` for its first owner, `name#2` for the second, and so on."""
        owners = self._owners[name]
        if not any(known is owner for known in owners):
            owners.append(owner)
        place = [known is owner for known in owners].index(True)
        return f"{name}#{place + 1}" if place else name


class AdoptedVariable(NamedTuple):
    """A variable that a user's compressor or memory keeps its state in."""

    variable: tf.Variable
    initialise_once: tf.Operation


class RankState:
    def __init__(self) -> None:
        # The exchanges.
        self.tensor_names = Names()
        """Ranks match what they exchange by these."""
        self.call_names = Names()
        """The same for plain collectives, such as `all_gather`."""
        self.slots: Dict[str, None] = {}
        """The names of residuals and the like, in order. Their values are in the session."""
        self._slot_names = Names()
        self.lines: Dict[str, Any] = {}
        """The `DelayLine`s, by name."""
        self.adopted_variables: Dict[str, AdoptedVariable] = {}
        self.functions: "weakref.WeakKeyDictionary[object, Any]" = weakref.WeakKeyDictionary()
        """For each communicator, the exchanges that were built as functions."""
        self.has_join = self.has_gathers = False
        """`hvd.join` and gathered payloads exclude each other, and either may be built first."""
        self.carries_notice = False
        """Whether a message goes to all ranks, which tells them of a SIGTERM on this one."""
        self.take_exchange: Optional[Callable[[Any, Sequence[Any]], bool]] = None
        """Set while a job builds its model. Takes a communicator and the tensors that it is about
        to exchange, and says whether the job will exchange them in its place."""

        # The ranks' copies of the model.
        self.may_differ = False
        """Under model averaging, every global variable is its rank's own. A checkpoint then holds
        each rank's values, and their mean as the model."""
        self.optimizer_slots: Set[str] = set()
        """The names of variables that are no part of that model, and so need cross no link."""
        self.is_asynchronous = False
        """No collective keeps the ranks at one step."""
        self.local_variables: Set[str] = set()
        """The names of the variables that differ under synchronous SGD too."""
        self.publishers: List[Callable[[], tf.Operation]] = []
        """Each builds an op that shows this rank's first model to its peers."""
        self.after_restore: List[Callable[[tf.Session], object]] = []
        """Called on all ranks together, once the variables have the values to go on from."""

        # The place in the data.
        self.positions: List[tf.Variable] = []
        """One for each pipeline."""
        self.input_holds: List[threading.Event] = []

    def slot(self, owner: object, name: str) -> str:
        slot = self._slot_names.claim(owner, name)
        self.slots[slot] = None
        return slot

    def is_of_the_model(self, variable: tf.Variable) -> bool:
        return bool(variable.dtype.is_floating and variable.name not in self.optimizer_slots)

    def hold_input(self) -> threading.Event:
        """The pipelines wait until the event is set.

        Their queue runners start before any hook has restored the positions.
        """
        self.input_holds.append(threading.Event())
        return self.input_holds[-1]

    def announce_restore(self, session: tf.Session) -> None:
        for action in self.after_restore:
            action(session)


def rank_state() -> RankState:
    """The default graph's."""
    return per_graph(RankState)


def note_local(variable: tf.Variable) -> None:
    rank_state().local_variables.add(variable.name)
