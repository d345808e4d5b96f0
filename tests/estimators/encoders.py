"""A ResNet-18 as PyTorch lays it out: generated weights, and the network in NumPy."""

import numpy as np
from safetensors.numpy import save_file


def write_encoder(folder):
    """Returns the weights. Like a published file, it has parts that the U-Net does not use."""
    random, weights = np.random.RandomState(0), {"fc.weight": np.ones((10, 512), np.float32)}

    def layer(convolution, norm, inputs, outputs, side):
        kernel = random.randn(outputs, inputs, side, side) / np.sqrt(inputs) / side
        weights[f"{convolution}.weight"] = kernel.astype(np.float32)
        for name, low in {
            "weight": 0.5,
            "bias": -0.5,
            "running_mean": -0.5,
            "running_var": 0.5,
        }.items():
            weights[f"{norm}.{name}"] = (low + random.rand(outputs)).astype(np.float32)
        weights[f"{norm}.num_batches_tracked"] = np.array(7)

    layer("conv1", "bn1", 3, 64, 7)
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256)], 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            layer(f"{block}.conv1", f"{block}.bn1", before, width, 3)
            layer(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if before != width:
                layer(f"{block}.downsample.0", f"{block}.downsample.1", before, width, 1)
            before = width
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, str(folder / "model.safetensors"))
    return weights


def features(weights, image):
    """Of one [height, width, 3] image, in float64."""

    def shifts(x, side, stride, border=0.0):
        wider = np.pad(x, [(side // 2,) * 2] * 2 + [(0, 0)], constant_values=border)
        for y, z in np.ndindex(side, side):
            yield (y, z), wider[y : y + len(x) : stride, z : z + x.shape[1] : stride]

    def layer(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"].astype(float)
        x = sum(part @ kernel[:, :, y, z].T for (y, z), part in shifts(x, kernel.shape[2], stride))
        x = (x - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    found = [layer(image, "conv1", "bn1", 2).clip(0)]
    x = np.max([part for _, part in shifts(found[0], 3, 2, -np.inf)], axis=0)
    for stage in (1, 2, 3):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = 2 if f"{block}.downsample.0.weight" in weights else 1
            inner = layer(x, f"{block}.conv1", f"{block}.bn1", stride).clip(0)
            if stride == 2:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = (x + layer(inner, f"{block}.conv2", f"{block}.bn2")).clip(0)
        found.append(x)
    return found
