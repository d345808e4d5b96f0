"""One stream's work, shared out among the ranks by their speeds.

In each round, every rank casts a ballot: how much more work it can take, which block its session
wants next, and what it has to send. From the same ballots all ranks work out who makes the next
blocks. A dedicated preprocessor gets all that it can take, and the other ranks the rest.
"""

import collections
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Deque, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from gradwire.errors import DataError, TrainingError
from gradwire.pipelines.transport.parcels import Carrier, Label, packed, unpacked
from gradwire.pipelines.transport.stream import Batch, Block, Input, Route, Stopped

POLL_SECONDS = 0.05
# A rank sends further parcels in a round until it has this much, so that rounds stay short.
_ROUND_BYTES = 8 << 20
# How much of the best pace, in blocks a round, is remembered from one round to the next.
_MEMORY = 0.9
# The rounds that a block may take from its assignment to its arrival.
_ROUNDS_AHEAD = 6


class End(NamedTuple):
    """The first block of a lane that does not exist, or that cannot be made."""

    number: float = math.inf
    error: Optional[Exception] = None


class Ballot(NamedTuple):
    wanted: Optional[int]
    """The block that this rank's session takes next. None if it takes no more."""
    threads: int
    quota: int
    """How many blocks it should have in hand, to stay busy until the round after the next."""
    owed: Set[int]
    ends: List[End]
    labels: List[Label]
    has_backlog: bool


class Shares:
    """This rank's side. `changed` guards it, and is told when the session takes a block."""

    def __init__(
        self, input: Input, position: int, route: Route, rank: int, changed: threading.Condition
    ) -> None:
        self._route, self._rank, self._changed, self._threads = route, rank, changed, input.threads
        self._is_closed = False
        self._stream = input.stream(position, route, rank, lambda: self._is_closed)
        self._reading = ThreadPoolExecutor(1, "gradwire_read")
        self._making = ThreadPoolExecutor(input.threads, "gradwire_load")
        # What all ranks know alike, for each lane.
        self._next = list(range(route.lanes))
        self._ends = [End()] * route.lanes
        self._is_settled = [False] * route.lanes
        self._is_idle = False
        self._taken, self._appetite = 0, 0.0
        # This rank's own.
        self._owed: Set[int] = set()
        self._finished, self._pace = 0, 0.0
        self._found: List[End] = []
        self._errors: Dict[float, Exception] = {}
        self.outbox: Deque[Tuple[Label, np.ndarray]] = collections.deque()
        self._leaving: List[Tuple[Label, np.ndarray]] = []
        self._arrived: Dict[int, Block] = {}
        self._wanted = self._reported = rank % route.lanes
        self._interruption: Optional[BaseException] = None

    def batches(self, stopped: Stopped) -> Iterator[Batch]:
        return self._stream.batches(self._blocks(stopped))

    def is_resting(self) -> bool:
        """Whether no round is of use until this rank's session takes a block."""
        has_stock = self._wanted in self._arrived or self._has_ended(self._wanted)
        return self._is_idle and has_stock and self._wanted == self._reported

    def ballot(self, is_reading: bool) -> Ballot:
        with self._changed:
            self._leaving, self._reported = [], self._wanted
            while self.outbox and sum(each.size for each, _ in self._leaving) < _ROUND_BYTES:
                self._leaving.append(self.outbox.popleft())
            self._leaving.sort(key=lambda each: each[0])
            labels = [label for label, _ in self._leaving]
            for label in labels:
                if not label.is_raw:
                    self._finish(label.number)
            self._pace, self._finished = max(self._finished, _MEMORY * self._pace), 0
            quota = max(self._threads, math.ceil(2 * self._pace)) + 1
            found, self._found = self._found, []
            wanted = self._wanted if is_reading else None
            if not is_reading:
                self._arrived.clear()
            return Ballot(
                wanted, self._threads, quota, {*self._owed}, found, labels, bool(self.outbox)
            )

    def play(self, ballots: List[Ballot], carrier: Carrier) -> None:
        """The rest of a round. All ranks call it with the same ballots."""
        lanes = self._route.lanes
        for end in (end for ballot in ballots for end in ballot.ends):
            lane = int(end.number) % lanes
            if end.number < self._ends[lane].number:
                with self._changed:
                    self._ends[lane], self._is_settled[lane] = end, False
        owed = [set(filter(self._exists, ballot.owed)) for ballot in ballots]
        self._assign(ballots, owed)
        labels = [label for ballot in ballots for label in ballot.labels]
        parcels = carrier.move(labels, [parcel for _, parcel in self._leaving])
        parcels.update(each for each in self._leaving if self._rank in each[0].receivers)
        blocks = {label: unpacked(parcel) for label, parcel in parcels.items()}
        with self._changed:
            for label, block in blocks.items():
                if label.is_raw:
                    self._making.submit(self._make, label.number, block)
                else:
                    self._arrived[label.number] = block
            self._owed = set(filter(self._exists, self._owed))
            # An end counts only once no earlier block can turn out to be an error.
            busy = {number % lanes for numbers in owed for number in numbers}
            self._is_settled = [lane not in busy for lane in range(lanes)]
            self._is_idle = not busy
            self._changed.notify_all()

    def close(self, interruption: BaseException) -> None:
        """A session that wants a block which has not arrived then gets `interruption`."""
        with self._changed:
            self._interruption = interruption
            self._changed.notify_all()
        self._is_closed = True
        self._reading.shutdown()
        self._making.shutdown()

    def _exists(self, number: int) -> bool:
        return number < self._ends[number % self._route.lanes].number

    def _has_ended(self, number: int) -> bool:
        return self._is_settled[number % self._route.lanes] and not self._exists(number)

    def _assign(self, ballots: List[Ballot], owed: List[Set[int]]) -> None:
        """Adds to `owed`. The lane whose sessions are nearest to running dry comes first."""
        route = self._route
        wanted: Dict[int, int] = {}
        for number in sorted(each.wanted for each in ballots if each.wanted is not None):
            wanted.setdefault(number % route.lanes, number)
        taken = min(wanted.values())
        self._taken, self._appetite = taken, max(taken - self._taken, _MEMORY * self._appetite)
        window = sum(ballot.threads + 2 for ballot in ballots) + _ROUNDS_AHEAD * self._appetite
        while wanted:
            lead, lane = min((self._next[lane] - wanted[lane], lane) for lane in wanted)
            number = self._next[lane]
            free = [ballot.quota - len(numbers) for ballot, numbers in zip(ballots, owed)]
            maker = self._maker_of(number, free) if lead < window and self._exists(number) else None
            if maker is None:
                del wanted[lane]
                continue
            owed[maker].add(number)
            self._next[lane] += route.lanes
            if maker == self._rank:
                with self._changed:
                    self._owed.add(number)
            reader = route.reader_of(number)
            if self._rank == (maker if reader is None else reader):
                self._reading.submit(self._read, number, maker)

    def _maker_of(self, number: int, free: List[int]) -> Optional[int]:
        route, split = self._route, self._route.split
        preferences: List[Sequence[int]] = [
            range(split.compute_ranks, split.ranks),
            route.receivers(number),
            range(split.first_preprocessor, split.ranks),
        ]
        if route.is_pinned:
            preferences = [[route.reader_of(number) or 0]]
        for ranks in preferences:
            rank = max(ranks, key=free.__getitem__, default=None)
            if rank is not None and free[rank] > 0:
                return int(rank)
        return None

    def _read(self, number: int, maker: int) -> None:
        try:
            raw = None if self._is_closed else self._stream.read(number)
            if raw is None:
                self._end(number, None)
            elif maker == self._rank:
                self._making.submit(self._make, number, raw)
            else:
                self._post(number, raw, (maker,), is_raw=True)
        except Exception as error:
            self._end(number, error)

    def _make(self, number: int, raw: Block) -> None:
        receivers = self._route.receivers(number)
        try:
            block = raw if self._is_closed else self._stream.make(number, raw)
            if receivers != (self._rank,):
                self._post(number, block, receivers, is_raw=False)
                return
            with self._changed:
                if self._interruption is None:  # Else it may be unfinished.
                    self._arrived[number] = block
                self._finish(number)
                self._changed.notify_all()
        except Exception as error:
            self._end(number, error)

    def _post(self, number: int, block: Block, receivers: Tuple[int, ...], is_raw: bool) -> None:
        parcel = packed(block)
        self.outbox.append((Label(self._rank, receivers, number, is_raw, len(parcel)), parcel))

    def _finish(self, number: int) -> None:
        self._owed.discard(number)
        self._finished += 1

    def _end(self, number: int, error: Optional[Exception]) -> None:
        """The other ranks get an error's text, since a user's class may not be picklable."""
        told: Optional[Exception] = None
        if error is not None:
            self._errors[number] = error
            text = f"Preprocessing failed on rank {self._rank}: {type(error).__name__}: {error}"
            told = DataError(str(error)) if isinstance(error, DataError) else TrainingError(text)
        with self._changed:
            self._found.append(End(number, told))

    def _blocks(self, stopped: Stopped) -> Iterator[Block]:
        for number in self._route.numbers_for(self._rank):
            with self._changed:
                self._wanted = number
                self._changed.notify_all()
                while number not in self._arrived or not self._exists(number):
                    if self._has_ended(number):
                        end = self._ends[number % self._route.lanes]
                        if end.error is None:
                            return
                        raise self._errors.get(end.number, end.error)
                    if self._interruption is not None:
                        raise self._interruption
                    if stopped():
                        return
                    self._changed.wait(POLL_SECONDS)
                block = self._arrived.pop(number)
            yield block
