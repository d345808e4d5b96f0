"""What an optimizer tells checkpoints and training loops about the ranks' copies of the model."""

from typing import Callable, List, Set

import tensorflow.compat.v1 as tf

from gradwire.graphs import per_graph


class Replicas:
    """One for each graph (`per_graph`). By default, all ranks hold the same variables."""

    def __init__(self) -> None:
        self.may_differ = False
        """Under model averaging, every global variable is its rank's own. A checkpoint then holds
        each rank's values, and their mean as the model."""
        self.is_asynchronous = False
        """No collective keeps the ranks at one step."""
        self.local_variables: Set[str] = set()
        """The names of those that differ under synchronous SGD too."""
        self.after_restore: List[Callable[[tf.Session], object]] = []
        """Called on all ranks together, once the variables have the values to go on from."""

    def announce(self, session: tf.Session) -> None:
        for action in self.after_restore:
            action(session)


def note_local(variable: tf.Variable) -> None:
    per_graph(Replicas).local_variables.add(variable.name)
