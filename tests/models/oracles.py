"""The U-Net and its losses in float64 NumPy, written from the published description."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activate(name, x, alpha=None):
    negative = np.expm1(np.minimum(x, 0))
    if name.startswith("prelu"):
        return np.maximum(x, sigmoid(alpha) * x)
    return {
        "relu": np.maximum(x, 0),
        "leaky_relu": np.where(x > 0, x, 0.2 * x),
        "elu": np.where(x > 0, x, negative),
        "selu": 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * negative),
        "crelu": np.concatenate([np.maximum(x, 0), np.maximum(-x, 0)], axis=-1),
    }[name]


def local_contrast(images):
    brightness = np.log(images + 16.0)
    result = np.empty_like(brightness)
    for row, column in np.ndindex(images.shape[1:3]):
        square = brightness[:, max(row - 16, 0) : row + 17, max(column - 16, 0) : column + 17]
        result[:, row, column] = 5 * (brightness[:, row, column] - square.mean(axis=(1, 2)))
    return result


def convolve(x, kernel, bias):
    side, (_, height, width, _) = len(kernel), x.shape
    padding = ((side - 1) // 2, side // 2)
    x = np.pad(x, [(0, 0), padding, padding, (0, 0)])
    return bias + sum(
        x[:, row : row + height, column : column + width] @ kernel[row, column]
        for row, column in np.ndindex(side, side)
    )


def unet_logits(images, weights, activation):
    """`weights` are the values of the variables, in the order in which the layers use them."""
    weights = iter(weights)

    def conv(x):
        x = convolve(x, next(weights), next(weights))
        return activate(activation, x, next(weights) if activation.startswith("prelu") else None)

    _, height, width, _ = images.shape
    padding = [(0, 0), (0, -height % 16), (0, -width % 16), (0, 0)]
    x, skips = np.pad(images.astype(np.float64), padding, mode="symmetric"), []
    for _ in range(4):
        skips.append(conv(conv(x)))
        n, h, w, c = skips[-1].shape
        x = skips[-1].reshape(n, h // 2, 2, w // 2, 2, c).max(axis=(2, 4))
    for skip in reversed(skips):
        x = conv(conv(conv(x)).repeat(2, axis=1).repeat(2, axis=2))
        x = np.concatenate([x, skip], axis=-1)
    return convolve(conv(conv(x)), next(weights), next(weights))[:, :height, :width]


def loss(name, logits, y):
    p = sigmoid(logits.astype(np.float64))
    clipped = np.clip(p, 1e-7, 1 - 1e-7)
    sorensen = 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)
    entropy = (np.logaddexp(0, logits) - y * logits).mean()
    each = [
        loss("dice_sorensen", z, m) + 0.05 * np.average(np.logaddexp(0, -z), weights=m)
        if m.sum() >= 1
        else 0.03 * np.logaddexp(0, z.max())
        for z, m in (zip(logits, y) if name == "per_image" else ())
    ]
    return {
        "per_image": entropy + sum(each) / len(y),
        "x-entropy": (-y * np.log(clipped) - (1 - y) * np.log(1 - clipped)).mean(),
        "l2_loss": ((p - y) ** 2).sum() / 2,
        "dice_sorensen": sorensen,
        "dice_jaccard": 1 - (2 * (p * y).sum() + 1) / ((p**2).sum() + (y**2).sum() + 1),
        "adaptive_loss": sorensen if sorensen < 0.3 else entropy,
        "dice_and_entropy": sorensen + entropy,
    }[name]


def metrics(probabilities, masks):
    """Scores lists of images, treating each as a set of pixel numbers."""
    result = {}
    defective = [mask.max() > 0.5 for mask in masks]
    for t in (0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99):
        sets = [
            (set(np.flatnonzero(p > t)), set(np.flatnonzero(y > t)))
            for p, y in zip(probabilities, masks)
        ]
        dice = [(2 * len(p & y) + 1e-5) / (len(p) + len(y) + 1e-5) for p, y in sets]
        result[f"IoU_THS_{t}"] = np.mean(dice)
        verdicts = [(bool(p), truth) for (p, _), truth in zip(sets, defective)]
        for cell, verdict in {"TP": (1, 1), "TN": (0, 0), "FP": (1, 0), "FN": (0, 1)}.items():
            result[f"Confusion_Matrix_{cell}_THS_{t}"] = verdicts.count(verdict)
        if t == 0.5:
            result["dice_defective"] = np.mean(np.compress(defective, dice))
            result["iou_defective"] = np.mean([len(p & y) / len(p | y) for p, y in sets if y])
    return result
