"""The collectives that take one round of blocks from the preprocessors to the compute ranks."""

from typing import Dict, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.pipelines.layout import Split

QUEUE_NAMES = {
    "all_shared": "to_allgather",
    "single_bcast": "to_allgather",
    "multi_bcast": "to_bcast",
    "scatter": "to_scatter",
}


class Arrangement:
    """Every rank makes one, since they register its process sets together.

    In round r, preprocessor p loads block r * preprocessors + p: that many times `block_rows`
    slots in, and `block_rows` slots long.
    """

    def __init__(self, split: Split, rank: int, block_rows: int, row_bytes: int) -> None:
        self.split, self._rank = split, rank
        self.preprocessor = rank - split.first_preprocessor
        """This rank's number among the preprocessors, or a negative one."""
        self._block_rows, self._row_bytes = block_rows, row_bytes
        self.everyone = Group.of_all_ranks()
        if split.arrangement == "single_bcast":
            self._gatherers = self._group_of(range(split.first_preprocessor, split.ranks))
            self._audience = self._group_of(range(split.first_preprocessor + 1))

    def rounds(self, slots: int) -> int:
        return -(-slots // (self._block_rows * self.split.preprocessors))

    def slots(self, round_number: int) -> np.ndarray:
        """This preprocessor's block. To be scattered, it is sorted by where its rows go."""
        start = (round_number * self.split.preprocessors + self.preprocessor) * self._block_rows
        slots = np.arange(start, start + self._block_rows)
        if self.split.arrangement != "scatter":
            return slots
        return slots[np.argsort(slots % self.split.shards, kind="stable")]

    def shares(self, slots: np.ndarray) -> np.ndarray:
        """How many of a block's rows each rank gets under `scatter`."""
        return np.bincount(slots % self.split.shards, minlength=self.split.ranks).astype(np.int32)

    def move(self, block: Optional[Dict[str, tf.Tensor]], name: str) -> List[tf.Tensor]:
        """Takes a preprocessor's `rows` and `shares`. Returns the blocks that reach this rank."""
        split, everyone = self.split, self.everyone
        rows = self._blank(0) if block is None else block["rows"]
        if split.arrangement == "all_shared":
            return [everyone.allgather(rows, name)]
        # Where every rank's share is the whole, a broadcast scatters it without making copies.
        if split.arrangement == "multi_bcast" or (
            split.arrangement == "scatter" and split.is_ensemble
        ):
            blank = self._blank(self._block_rows)
            return [
                everyone.broadcast(rows if root == self._rank else blank, root, f"{name}_{root}")
                for root in range(split.first_preprocessor, split.ranks)
            ]
        if split.arrangement == "single_bcast":
            if self._gatherers is None:
                rows = self._blank(self._block_rows * split.preprocessors)
            else:
                rows = self._gatherers.allgather(rows, f"{name}_gather")
            if self._audience is not None:
                rows = self._audience.broadcast(rows, split.first_preprocessor, name)
            return [rows]
        if block is None:
            return [everyone.alltoall(rows, tf.zeros([split.ranks], tf.int32), name)]
        return [everyone.alltoall(rows, block["shares"], name)]

    def _blank(self, rows: int) -> tf.Tensor:
        return tf.zeros([rows, self._row_bytes], tf.uint8)

    def _group_of(self, ranks: range) -> Optional[Group]:
        process_set = roles.process_set_of(ranks)
        return Group(process_set) if self._rank in ranks else None
