"""A user's best unrated items, by id: for `predict`, and in an export's own ops."""

import unicodedata
from typing import Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators.ncf.catalogue import Catalogue
from gradwire.estimators.ncf.evaluation import Predictor, logits_of
from gradwire.training import prediction_table

SIGNATURE = "recommend"
COLUMNS = ("user", "rank", "item", "score")
_DECOMPOSABLE = 0x30000  # No code point from here on has another spelling, or combines.


def recommend(
    predictor: Predictor, catalogue: Catalogue, name: str, user: Optional[int], top_k: int
) -> List[prediction_table.Row]:
    """A user without a row gets the popular items, which have no score."""
    if user is None:
        popular = enumerate(catalogue.popular(top_k), 1)
        return [(name, place, catalogue.item_ids[item], "") for place, item in popular]
    unseen = np.delete(np.arange(len(catalogue.item_ids)), catalogue.rated_by(user))
    if not len(unseen):
        return []
    logits = logits_of(predictor, np.full(len(unseen), user), unseen)
    # Sorting all items would take as long as scoring them. A NaN stays in, and is sorted last.
    last = min(top_k, len(logits)) - 1
    with np.errstate(invalid="ignore"):
        near = np.flatnonzero(~(-logits > np.partition(-logits, last)[last]))
    best = near[np.argsort(-logits[near], kind="stable")[:top_k]]
    return [
        (name, place, catalogue.item_ids[unseen[at]], round(float(logits[at]), 6))
        for place, at in enumerate(best, 1)
    ]


def recommend_in_graph(
    score: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    catalogue: Catalogue,
    names: tf.Tensor,
    top_k: int,
) -> Dict[str, tf.Tensor]:
    """`score` gives the logits of users and items. One user at a time bounds the memory."""
    count = len(catalogue.item_ids)
    top_k, users = min(top_k, count), _rows_of(names, catalogue.user_ids)
    starts, rated = tf.constant(catalogue.starts), tf.constant(catalogue.rated)
    popular = tf.constant(catalogue.popular(top_k), tf.int32)

    def of_known(user: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        seen = rated[starts[user] : starts[user + 1]]
        is_seen = tf.scatter_nd(seen[:, None], tf.ones_like(seen), [count]) > 0
        logits = tf.where_v2(is_seen, -np.inf, score(tf.fill([count], user), tf.range(count)))
        scores, items = tf.math.top_k(logits, top_k)
        is_left = ~tf.gather(is_seen, items)
        return tf.where_v2(is_left, items, count), tf.where_v2(is_left, scores, 0.0)

    def of_any(user: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        return tf.cond(user >= 0, lambda: of_known(user), lambda: (popular, tf.zeros([top_k])))

    items, scores = tf.map_fn(of_any, users, (tf.int32, tf.float32), parallel_iterations=1)
    return {
        "items": tf.gather(tf.constant([*catalogue.item_ids, ""]), items),
        "scores": scores,
        "known": users >= 0,
    }


def _rows_of(names: tf.Tensor, ids: Sequence[str]) -> tf.Tensor:
    """-1 for an unknown name. TensorFlow has no op for Unicode's forms, so this builds NFD."""
    keys = [unicodedata.normalize("NFD", name) for name in ids]
    used, spellings = set("".join(keys)), {"\xa0": " "}
    for letter in map(chr, range(_DECOMPOSABLE)):
        parts = unicodedata.normalize("NFD", letter)
        if used.issuperset(parts):
            spellings[letter] = parts
    spelt = _table(list(spellings), list(spellings.values()), "\0")  # No id has that.
    alphabet = sorted(used)
    ranks = _table(alphabet, list(map(unicodedata.combining, alphabet)), 0)

    def decomposed(name: tf.Tensor) -> tf.Tensor:
        joined = tf.strings.reduce_join(spelt.lookup(tf.strings.unicode_split(name, "UTF-8")))
        letters = tf.strings.unicode_split(joined, "UTF-8")
        rank = ranks.lookup(letters)  # The accents of one letter are sorted by it.
        order = tf.argsort(
            256 * tf.cumsum(tf.cast(tf.equal(rank, 0), tf.int32)) + rank, stable=True
        )
        return tf.strings.reduce_join(tf.gather(letters, order))

    stripped = tf.strings.regex_replace(names, r"^[\s\pZ]+|[\s\pZ]+$", "")
    rows = _table(keys, np.arange(len(keys)), -1)
    return rows.lookup(tf.map_fn(decomposed, stripped))


def _table(keys: List[str], values: object, default: object) -> tf.lookup.StaticHashTable:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
