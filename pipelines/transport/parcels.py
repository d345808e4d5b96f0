"""Blocks as bytes, and the collectives that take them from rank to rank under each arrangement."""

import functools
import pickle
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import on_vectors
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.stream import ALIGNMENT, Block, aligned_empty

_SMALLEST_TRANSFER = 4096
_LARGEST_TRANSFER = 1 << 30  # MPI counts in a C int.
_LENGTH = np.dtype(np.int64)
_NOTHING = np.zeros(0, np.uint8)


class Label(NamedTuple):
    """What all ranks know of a parcel before it travels."""

    sender: int
    receivers: Tuple[int, ...]
    number: int
    is_raw: bool
    size: int


def packed(block: Block) -> np.ndarray:
    """A header, and then each array of numbers at a place from which it can be fed as it is."""
    numeric = [each for each in block.arrays if each.dtype != object]
    forms = [each if each.dtype == object else (each.dtype, each.shape) for each in block.arrays]
    header = pickle.dumps((forms, block.note), pickle.HIGHEST_PROTOCOL)
    parts = [np.array(len(header), _LENGTH), np.frombuffer(header, np.uint8), *numeric]
    starts = np.cumsum([0, *(_padded(part.nbytes) for part in parts)]).tolist()
    parcel = aligned_empty([starts[-1]], np.uint8)
    for part, start in zip(parts, starts):
        np.ndarray(part.shape, part.dtype, parcel, start)[...] = part
    return parcel


def unpacked(parcel: np.ndarray) -> Block:
    length = int(np.ndarray([], _LENGTH, parcel))
    arrays, note = pickle.loads(parcel[ALIGNMENT : ALIGNMENT + length].tobytes())
    start = ALIGNMENT + _padded(length)
    for place, form in enumerate(arrays):
        if isinstance(form, tuple):
            arrays[place] = np.ndarray(form[1], form[0], parcel, start)
            start += _padded(arrays[place].nbytes)
    return Block(arrays, note)


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Carrier:
    """Every rank of `group` makes one, since they register its process sets together."""

    def __init__(self, split: Split, group: Group, name: str, most_bytes: Optional[int]) -> None:
        self._split, self._group, self._name = split, group, name
        self._most_bytes = max(_SMALLEST_TRANSFER, most_bytes or _LARGEST_TRANSFER)
        self._collective = functools.lru_cache(None)(self._build)
        self._sets: Dict[str, Optional[Group]] = {"all": group}
        if split.arrangement == "single_bcast":
            first = split.first_preprocessor
            for key, ranks in (
                ("gatherers", range(first, split.ranks)),
                ("others", range(first + 1)),
            ):
                process_set = roles.process_set_of(ranks)
                self._sets[key] = Group(process_set) if group.rank in ranks else None

    def move(self, labels: List[Label], mine: Sequence[np.ndarray]) -> Dict[Label, np.ndarray]:
        """Takes all ranks' sorted labels, and this rank's parcels. Returns those meant for it."""
        transfers = -(-sum(label.size for label in labels) // self._most_bytes)
        rank, pieces = self._group.rank, []
        for turn in range(transfers):
            cuts = [[each.size * at // transfers for at in (turn, turn + 1)] for each in labels]
            own = [cut for cut, label in zip(cuts, labels) if label.sender == rank]
            sent = _joined([parcel[start:end] for parcel, (start, end) in zip(mine, own)])
            sizes = {label: end - start for label, (start, end) in zip(labels, cuts)}
            pieces.append(self._transfer(sizes, sent))
        wanted = [each for each in labels if rank in each.receivers and each.sender != rank]
        return {label: _joined([piece[label] for piece in pieces]) for label in wanted}

    def _transfer(self, sizes: Dict[Label, int], sent: np.ndarray) -> Dict[Label, np.ndarray]:
        arrangement, rank = self._split.arrangement, self._group.rank
        if arrangement in ("local", "scatter") and all(len(each.receivers) == 1 for each in sizes):
            shares = np.zeros(self._group.size, np.int32)
            for label in sizes:
                shares[label.receivers] += sizes[label] * (label.sender == rank)
            arrived = self._collective("alltoall", "all")(sent, shares)
            return _cut(arrived, {each: sizes[each] for each in sizes if rank in each.receivers})
        if arrangement in ("local", "all_shared"):
            return _cut(self._collective("allgather", "all")(sent), sizes)
        # Under `single_bcast`, a compute rank that sends is a middle man of its own.
        first = (
            self._split.first_preprocessor if arrangement == "single_bcast" else self._group.size
        )
        found: Dict[Label, np.ndarray] = {}
        for root in sorted({min(label.sender, first) for label in sizes}):
            theirs = {each: sizes[each] for each in sizes if min(each.sender, first) == root}
            content = sent if rank == root else np.empty(sum(theirs.values()), np.uint8)
            audience = "others" if root == first else "all"
            if root == first and self._sets["gatherers"]:
                content = self._collective("allgather", "gatherers")(sent)
            if self._sets[audience]:
                content = self._collective("broadcast", audience, root)(content)
            found.update(_cut(content, theirs))
        return found

    def _build(self, kind: str, members: str, *root: int) -> Callable[..., Any]:
        name = "_".join(map(str, [self._name, kind, members, *root]))
        collective = getattr(self._sets[members], kind)
        dtypes = [tf.uint8, tf.int32] if kind == "alltoall" else [tf.uint8]
        return on_vectors(lambda *vectors: collective(*vectors, *root, name), *dtypes)


def _cut(content: np.ndarray, sizes: Dict[Label, int]) -> Dict[Label, np.ndarray]:
    return dict(zip(sizes, np.split(content, np.cumsum(list(sizes.values()), dtype=int))))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) <= 1:
        return parts[0] if parts else _NOTHING
    return np.concatenate(parts, out=aligned_empty([sum(map(len, parts))], np.uint8))
