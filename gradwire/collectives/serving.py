"""Lets ranks fetch each other's bytes without a collective: a thread answers for its rank.

MPI's one-sided windows would need no thread, but they fail over TCP under MPI_THREAD_MULTIPLE. So a
request is a small message, which names what is wanted and the tag to answer with.
"""

import atexit
import itertools
import threading
import time
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Dict, List, NamedTuple, Optional, Tuple

import horovod.tensorflow as hvd
import numpy as np

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import TrainingError, UsageError
from gradwire.runtime.failure import end_rank

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI's own waits spin, so all waiting is done by testing and sleeping.
BUSY_SECONDS = 0.0002
_READY_SECONDS = 0.001
_IDLE_SECONDS = 0.01
_IDLE_AFTER_SECONDS = 1.0

_REQUEST_TAG = 0
_LAST_TAG = 32767  # The least that MPI guarantees.
_NOTHING = np.empty(0, np.uint8)


class Fetch:
    """One request and its answer."""

    def __init__(
        self, mpi: ModuleType, comm: "MPI.Comm", peer: int, key: int, tag: int, size: int
    ) -> None:
        self._bytes, self._question = np.empty(size, np.uint8), np.array([key, tag], np.int64)
        self._status = mpi.Status()
        self._answer = comm.Irecv(self._bytes, peer, tag)
        self._asking = comm.Isend(self._question, peer, _REQUEST_TAG)
        self.is_done = False

    def test(self) -> bool:
        if not self.is_done and self._answer.Test(self._status):
            self._asking.Wait()  # It has been answered, so it has arrived.
            self.is_done = True
        return self.is_done

    @property
    def answer(self) -> Optional[np.ndarray]:
        """None if the peer had published nothing."""
        return self._bytes if self._status.Get_count() else None


class _Sending(NamedTuple):
    request: "MPI.Request"
    published: np.ndarray
    """Kept until it has left, though a newer one may have been published."""


class Server:
    """This rank's end. Get it with `server_of`."""

    def __init__(self, group: Group) -> None:
        if not hvd.mpi_enabled() or not hvd.mpi_threads_supported():
            raise UsageError(
                "Pair averaging needs Horovod on MPI with MPI_THREAD_MULTIPLE. Start the job with "
                "`gradwire launch` or mpirun, or use SynchronousAveragingOptimizer."
            )
        from mpi4py import MPI  # Not earlier: the import starts MPI if Horovod has not.

        self._mpi = MPI
        members = allgather_value(group, MPI.COMM_WORLD.rank)
        self._comm = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(members))
        self._leaving = self._comm.Dup()
        self._published: Dict[int, np.ndarray] = {}
        self._served: Dict[int, int] = {}
        self._fetches: List[Fetch] = []
        self._tags = itertools.cycle(range(_REQUEST_TAG + 1, _LAST_TAG + 1))
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="gradwire-server", daemon=True)
        self._thread.start()
        # Another rank's exit makes Horovod's thread end MPI here, maybe while `close` still runs.
        # MPI deletes this attribute before anything else, which holds that thread up until then.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: close_all()), True)

    def publish(self, key: int, content: np.ndarray = _NOTHING) -> None:
        """`content` must not change afterwards. Without it, what was published is withdrawn."""
        self._published[key] = content

    def served_bytes(self, key: int) -> int:
        """What has been sent under `key` so far."""
        return self._served.get(key, 0)

    def fetch(self, peer: int, key: int, size: int) -> Fetch:
        if self._is_closed:
            raise TrainingError("Horovod has been shut down, so no peer can be asked any more.")
        with self._lock:
            fetch = Fetch(self._mpi, self._comm, peer, key, next(self._tags), size)
            self._fetches = [each for each in self._fetches if not each.is_done] + [fetch]
        return fetch

    def barrier(self) -> None:
        _wait(self._comm.Ibarrier().Test, _READY_SECONDS)

    def close(self) -> None:
        """Goes on answering until every rank has called it.

        The first rank to shut Horovod down ends MPI on all, so none may do that any sooner.
        """
        for fetch in self._fetches:
            _wait(fetch.test, _READY_SECONDS)
        _wait(self._leaving.Ibarrier().Test, _IDLE_SECONDS)
        self._is_closed = True
        self._thread.join()

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            end_rank(error)

    def _serve(self) -> None:
        question, status = np.empty(2, np.int64), self._mpi.Status()
        sending: List[_Sending] = []
        last_asked = time.monotonic()
        listening = self._comm.Irecv(question, self._mpi.ANY_SOURCE, _REQUEST_TAG)
        while sending or not self._is_closed:
            if listening.Test(status):
                key, tag = map(int, question)
                content = self._published.get(key, _NOTHING)
                sending.append(_Sending(self._comm.Isend(content, status.source, tag), content))
                self._served[key] = self.served_bytes(key) + content.size
                listening = self._comm.Irecv(question, self._mpi.ANY_SOURCE, _REQUEST_TAG)
                last_asked = time.monotonic()
                continue
            sending = [each for each in sending if not each.request.Test()]
            is_idle = time.monotonic() - last_asked > _IDLE_AFTER_SECONDS
            if sending and not is_idle:
                time.sleep(BUSY_SECONDS)
            else:
                time.sleep(_IDLE_SECONDS if is_idle and not sending else _READY_SECONDS)
        listening.Cancel()
        listening.Wait()


_servers: Dict[Tuple[int, ...], Server] = {}
_closing = threading.Lock()


def server_of(group: Group) -> Server:
    """All of the group's ranks call it. They wait for each other the first time only."""
    members = tuple(group.process_set.ranks)
    if members not in _servers:
        _servers[members] = Server(group)
        # Exit handlers run last to first, so this one runs before Horovod's.
        atexit.register(close_all)
    return _servers[members]


def close_all() -> None:
    with _closing:
        while _servers:
            _servers.popitem()[1].close()


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    while not is_done():
        time.sleep(seconds)
