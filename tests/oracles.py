"""What the compressors, memories and communicators should compute, in plain NumPy."""

import functools
import math

import numpy as np


def top_k(values, ratio):
    flat = values.ravel()
    k = max(1, math.floor(ratio * flat.size))
    kept = np.argsort(-np.abs(flat), kind="stable")[:k]
    result = np.zeros_like(flat)
    result[kept] = flat[kept]
    return result.reshape(values.shape)


def half(values):
    return values.astype(np.float16).astype(values.dtype)


def compressor_named(name, ratio=0.1):
    return {"none": np.copy, "fp16": half, "topk": functools.partial(top_k, ratio=ratio)}[name]


class Exchange:
    """All ranks' view of one tensor, step after step."""

    def __init__(self, compress, feedback=True, beta=1.0, gamma=1.0, average=True):
        self.compress, self.feedback, self.average = compress, feedback, average
        self.beta, self.gamma = np.float32(beta), np.float32(gamma)
        self.residuals = {}

    def step(self, gradients):
        sent = []
        for rank, gradient in enumerate(gradients):
            compensated = np.asarray(gradient)
            if self.feedback:
                compensated = np.asarray(
                    self.beta * self.residuals.get(rank, np.float32(0)) + self.gamma * compensated
                )
            sent.append(self.compress(compensated))
            self.residuals[rank] = compensated - sent[-1]
        total = functools.reduce(np.add, sent)
        return total / total.dtype.type(len(sent)) if self.average else total
