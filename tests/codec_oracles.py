"""Each compressor's rule, in plain NumPy on flat float32 vectors.

A rule takes the vector and returns C(x). Where chance, a sample or a tie decides, it also takes
what the codec gave, checks that this is a possible outcome, and returns it.
"""

import math

import numpy as np

from tests.oracles import half, top_k

PARAMS = {
    "compress_ratio": 0.1,
    "threshold": 1.5,
    "quantum_num": 15,
    "quantiles": 8,
    "error_bound": 2.0**-9,
    "momentum": 0.75,
    "lr": 0.25,
}


def share_of(count, params):
    return max(1, math.floor(params["compress_ratio"] * count))


def mean_of(values):
    return np.float32(values.mean(dtype=np.float64) if values.size else 0)


def signs(x, params):
    return np.where(x < 0, -1, 1).astype(np.float32)


def one_bit(x, params):
    return np.where(x < 0, mean_of(x[x < 0]), mean_of(x[x >= 0]))


def adaq(x, params):
    result = np.zeros_like(x)
    for side in (x, -x):
        members = np.count_nonzero(side > 0)
        kept = np.argsort(-side, kind="stable")[: min(members, share_of(members, params))]
        result[kept] = mean_of(x[kept])
    return result


def u8bit(x, params, got):
    levels = [0.0]
    for decade in range(1, 7):
        for low, high in ((0.1, 0.45), (0.45, 1)):
            edges = np.linspace(low, high, 2 ** (decade - 1) + 1)
            levels += list((edges[1:] + edges[:-1]) / 2 * 10.0 ** (decade - 6))
    levels = np.array([*levels, 0.99570298], np.float32)
    largest = np.abs(x).max()
    shares = np.abs(x) / (largest or np.float32(1))
    # Rounding may break a near tie either way.
    nearest = [levels[np.abs(shares[:, None] * f - levels).argmin(1)] for f in (1 - 1e-6, 1 + 1e-6)]
    return one_of(got, *(np.sign(x) * level * largest for level in nearest))


def inceptionn(x, params):
    step = np.float32(2.0 ** math.floor(math.log2(params["error_bound"])))
    rounded = np.sign(x) * np.floor(np.abs(x) / step + np.float32(0.5)) * step
    is_exact = (np.abs(x) >= 1) | (np.abs(rounded) > 32767 * step)
    return np.where(is_exact, x, np.where(np.abs(x) < step, 0, rounded)).astype(np.float32)


def sketch(x, params, got):
    buckets = min(params["quantiles"], x.size)
    if x.size <= 64 * buckets:
        edges = np.sort(x)[np.arange(1, buckets) * x.size // buckets - 1]
        bucket = np.searchsorted(edges, x)
    else:
        assert (np.diff(got[np.argsort(x)]) >= 0).all()
        _, bucket, counts = np.unique(got, return_inverse=True, return_counts=True)
        assert len(counts) <= buckets
        assert len(np.unique(x)) < 0.9 * x.size or counts.max() < 2.2 * x.size / buckets
    return np.array([mean_of(x[bucket == each]) for each in range(buckets)])[bucket]


def one_of(got, first, second):
    assert (np.isclose(got, first, 1e-5, 0) | np.isclose(got, second, 1e-5, 0)).all()
    return got


def random_k(x, params, got):
    k = share_of(x.size, params)
    assert k - np.count_nonzero(x == 0) <= np.count_nonzero(got) <= k
    return one_of(got, 0, x)


def sending_probabilities(x, params):
    magnitudes, budget = np.abs(x.astype(np.float64)), params["compress_ratio"] * x.size
    if np.count_nonzero(x) <= budget:
        return np.ones(x.size)
    low, high = -200.0, 200.0
    for _ in range(80):
        middle = (low + high) / 2
        is_over = np.minimum(2**middle * magnitudes, 1).sum() > budget
        low, high = (low, middle) if is_over else (middle, high)
    return np.maximum(np.minimum(2**low * magnitudes, 1), 1e-300)


def in_steps(x, step, got):
    below = np.floor(np.abs(x) / (step or 1) * (1 + 1e-6))
    assert (np.abs(got) <= np.abs(x) + step * (1 + 1e-5)).all() and (got * np.sign(x) >= 0).all()
    steps = np.abs(got) / (step or 1)
    assert np.allclose(steps, np.round(steps), atol=2e-2) and (np.round(steps) >= below - 1).all()
    return got


def norm(x):
    return np.linalg.norm(x.astype(np.float64))


def clipped(x):
    limit = 2.5 * x.std(dtype=np.float64)
    return np.clip(x, -limit, limit) if limit > 0 else x


def natural(x, params, got):
    below = np.sign(x) * 2.0 ** (np.frexp(x)[1] - 1.0)
    return one_of(got, below, 2 * below)


EXACT = {
    "none": lambda x, params: x,
    "fp16": lambda x, params: half(x),
    "topk": lambda x, params: top_k(x, params["compress_ratio"]),
    "dgc": lambda x, params: top_k(x, params["compress_ratio"]),
    "threshold": lambda x, params: x * (np.abs(x) > np.float32(params["threshold"])),
    "adaq": adaq,
    "signsgd": signs,
    "signum": signs,
    "efsignsgd": lambda x, params: signs(x, params) * mean_of(np.abs(x)),
    "onebit": one_bit,
    "inceptionn": inceptionn,
}
CHECKED = {
    "sketch": sketch,
    "u8bit": u8bit,
    "randomk": random_k,
    "adapsparse": lambda x, params, got: one_of(got, 0, x / sending_probabilities(x, params)),
    "qsgd": lambda x, params, got: in_steps(x, norm(x) / params["quantum_num"], got),
    "terngrad": lambda x, params, got: one_of(got, 0, np.sign(x) * np.abs(clipped(x)).max()),
    "natural": natural,
}

# The mean of C(x), and a bound on the expected squared distance from that mean.
MOMENTS = {
    "randomk": lambda x, params: (
        x * params["compress_ratio"],
        params["compress_ratio"] * (1 - params["compress_ratio"]) * norm(x) ** 2,
    ),
    "adapsparse": lambda x, params: (x, np.sum(x**2 * (1 / sending_probabilities(x, params) - 1))),
    "qsgd": lambda x, params: (
        x,
        min(x.size / params["quantum_num"] ** 2, x.size**0.5 / params["quantum_num"])
        * norm(x) ** 2,
    ),
    "terngrad": lambda x, params: (
        clipped(x),
        np.sum(np.abs(clipped(x)) * (np.abs(clipped(x)).max() - np.abs(clipped(x)))),
    ),
    "natural": lambda x, params: (x, norm(x) ** 2 / 8),
}


def compressed(name, x, params, got):
    if x.size == 0:
        return x
    if "+" in name:
        return stacked(*name.split("+"), x, params, got)
    return EXACT[name](x, params) if name in EXACT else CHECKED[name](x, params, got)


def nearest_steps(x, levels, got):
    """What `qsgd` and `terngrad` become as coders of a residual."""
    largest = np.abs(x).max()
    step = min(largest / levels, 1.224 * norm(x) / math.sqrt(x.size))
    # Rounding may break a near tie either way.
    counts = [np.minimum(np.rint(np.abs(x) / step * f), levels) for f in (1 - 1e-5, 1 + 1e-5)]
    return one_of(got, *(np.sign(x) * count * step for count in counts))


def stacked(sparsifier, coder, x, params, got):
    """The coder's rule on the selected values alone."""
    coder = "efsignsgd" if coder == "sign" else coder
    if sparsifier in EXACT:
        selected = EXACT[sparsifier](x, params)
    elif coder in ("qsgd", "terngrad"):
        # What was drawn and then rounded to zero cannot be seen, and yet counts in the scale.
        assert (got * np.sign(x) >= 0).all()
        return got
    else:
        scaled = x / sending_probabilities(x, params) if sparsifier == "adapsparse" else x
        selected = (scaled * (got != 0)).astype(np.float32)
        assert sparsifier != "randomk" or np.count_nonzero(got) <= share_of(x.size, params)
    result, places = np.zeros_like(x), np.flatnonzero(selected)
    if coder in ("qsgd", "terngrad") and places.size:
        levels = params["quantum_num"] if coder == "qsgd" else 1
        result[places] = nearest_steps(selected[places], levels, got[places])
        return result
    result[places] = compressed(
        coder, selected[places], params, None if got is None else got[places]
    )
    return result


def is_checked(name):
    return any(part in CHECKED for part in name.split("+"))


def packed_bits(name, x, params, got):
    """What fixed-width packing takes for each element, given what was sent."""
    d, q = x.size, np.count_nonzero(got) / x.size
    index = min(1, q * math.ceil(math.log2(d)))
    magnitudes, bound = np.abs(x), params["error_bound"]
    middle = 2.0 ** (math.log2(bound) + math.ceil(-math.log2(bound) / 2))
    by_class = np.select([magnitudes >= 1, magnitudes >= middle, magnitudes >= bound], [32, 16, 8])
    return {
        **dict.fromkeys(["topk", "threshold", "dgc", "adapsparse"], 32 * q + index),
        **dict.fromkeys(["signsgd", "signum"], 1),
        "none": 32,
        "fp16": 16,
        "randomk": 32 * q,
        "adaq": q + index + 64 / d,
        "efsignsgd": 1 + 32 / d,
        "onebit": 1 + 64 / d,
        "qsgd": math.ceil(math.log2(2 * params["quantum_num"] + 1)) + 32 / d,
        "terngrad": 2 + 32 / d,
        "natural": 9,
        "u8bit": 8 + 32 / d,
        "sketch": math.ceil(math.log2(params["quantiles"])) + 32 * params["quantiles"] / d,
        "inceptionn": 2 + by_class.mean(),
    }[name]


class Rank:
    """One rank's memory and compressor state for one flat tensor."""

    def __init__(self, compressor, memory):
        self.compressor, self.memory = compressor, memory
        self.residual = self.momentum = np.float32(0)

    def compensate(self, gradient, received=0):
        decay = np.float32(PARAMS["momentum"])
        if self.memory == "dgc":
            gradient = self.momentum = decay * self.momentum + gradient
        elif self.memory == "efsignsgd":
            gradient = np.float32(PARAMS["lr"]) * gradient
        self.compensated = gradient + (received + self.residual)
        return self.compensated

    def send(self, got):
        source, decay = self.compensated, np.float32(PARAMS["momentum"])
        if self.compressor == "signum":
            source = self.momentum = decay * self.momentum + (1 - decay) * source
        sent = compressed(self.compressor, source, PARAMS, got).astype(np.float32)
        if self.memory != "none":
            self.residual = self.compensated - sent
        if self.memory == "dgc":
            self.momentum = self.momentum * (sent == 0)
        return sent


def aggregate(compressor, sent_by_rank):
    total = np.sum(sent_by_rank, axis=0, dtype=np.float64)
    if compressor in ("signsgd", "signum"):
        return np.sign(total)
    return total / len(sent_by_rank) / (PARAMS["lr"] if compressor == "efsignsgd" else 1)
