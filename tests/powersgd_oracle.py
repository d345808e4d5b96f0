"""PowerSGD in plain NumPy and float64, in the paper's notation."""

import numpy as np


def _mix(words):
    """SplitMix64."""
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def first_q(length, rank, seed=0):
    """The Gaussian that `seed` stands for."""
    streams = _mix(_mix(np.array([seed], np.uint64)) + np.arange(rank, dtype=np.uint64))
    words = _mix(np.arange(length, dtype=np.uint64)[:, None] + streams)
    u, v = ((half + 0.5) / 2**32 for half in np.divmod(words, np.uint64(2**32)))
    return np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v)


def orthonormal(columns):
    """Those that the earlier ones span become zero."""
    basis = np.zeros_like(columns)
    for k, column in enumerate(columns.T):
        rest = column - basis @ (basis.T @ column)
        if np.linalg.norm(rest) > 1e-6 * np.linalg.norm(column):
            basis[:, k] = rest / np.linalg.norm(rest)
    return basis


class PowerSGDExchange:
    """All ranks' view of one tensor, step after step."""

    def __init__(self, compress_rank=1, momentum_factor=0.9, seed=0, average=True):
        self.rank, self.momentum_factor = compress_rank, momentum_factor
        self.seed, self.average = seed, average
        self.residuals, self.momentum, self.q = {}, 0, 0

    def elements_sent(self, shape):
        size = int(np.prod(shape))
        if len(shape) < 2 or size == 0:
            return size
        return min(size, self.rank * (shape[-1] + size // shape[-1]))

    def step(self, gradients):
        first = np.asarray(gradients[0])
        tensors = [np.asarray(gradient, np.float64) for gradient in gradients]
        if self.elements_sent(first.shape) == first.size:
            result = np.mean(tensors, axis=0)
        else:
            tensors = [self.residuals.get(rank, 0) + each for rank, each in enumerate(tensors)]
            result = self._low_rank_mean(tensors)
            self.residuals = {rank: each - result for rank, each in enumerate(tensors)}
        if self.momentum_factor:
            self.momentum = self.momentum_factor * self.momentum + result
            result = result + self.momentum
        return np.asarray(result * (1 if self.average else len(tensors)), first.dtype)

    def _low_rank_mean(self, tensors):
        shape = tensors[0].shape
        matrices = [tensor.reshape(-1, shape[-1]).T for tensor in tensors]
        fresh = first_q(matrices[0].shape[1], self.rank, self.seed)
        q = np.where(np.any(self.q, axis=0), self.q, fresh)
        p = orthonormal(np.mean([matrix @ q for matrix in matrices], axis=0))
        self.q = np.mean([matrix.T @ p for matrix in matrices], axis=0)
        return (p @ self.q.T).T.reshape(shape)
