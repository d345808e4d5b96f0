"""The benchmarks' networks in PyTorch, at their default sizes, with their losses and optimizers.

For the Python that has PyTorch, which has no gradwire. Calling a network gives its loss.
"""

import math
from typing import Any, Callable, Dict, List, Sequence, Tuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    WEIGHTS: int
    """As many as gradwire's has."""

    def batch(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def updater(self) -> Callable[[], Any]:
        return torch.optim.Adam(self.parameters(), 1e-4, fused=True).step


def _twice(channels: int, first: int, second: int) -> nn.Module:
    layers = [nn.Conv2d(channels, first, 3, padding=1), nn.Conv2d(first, second, 3, padding=1)]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True))


class UNet(Network):
    WEIGHTS = 1_850_305
    _DOWN = (32, 32, 64, 128)
    _UP = ((256, 256, 128), (128, 64, 64), (64, 32, 32), (32, 16, 16))

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_twice, (1, *self._DOWN), self._DOWN, self._DOWN))
        self.up, self.enlarge, channels = nn.ModuleList(), nn.ModuleList(), self._DOWN[-1]
        for (first, second, enlarged), skip in zip(self._UP, reversed(self._DOWN)):
            self.up.append(_twice(channels, first, second))
            self.enlarge.append(nn.Conv2d(second, enlarged, 2, padding="same"))
            channels = enlarged + skip
        self.output = nn.Sequential(_twice(channels, 32, 32), nn.Conv2d(32, 1, 1))

    def forward(self, net: Tensor, masks: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(net))
            net = functional.max_pool2d(skips[-1], 2)
        for block, enlarge in zip(self.up, self.enlarge):
            net = functional.interpolate(block(net), scale_factor=2)
            net = torch.cat([functional.relu(enlarge(net), inplace=True), skips.pop()], 1)
        logits = self.output(net)
        found = torch.sigmoid(logits)
        dice = (2 * (found * masks).sum() + 1) / (found.sum() + masks.sum() + 1)
        return 1 - dice + functional.binary_cross_entropy_with_logits(logits, masks)

    def batch(self) -> Sequence[Tensor]:
        images = 2 * torch.rand(2, 1, 64, 64) - 1
        return images, (images > 0.9).float()

    def updater(self) -> Callable[[], Any]:
        rule = torch.optim.RMSprop(self.parameters(), 6e-4, 0.9, weight_decay=1e-5, centered=True)
        return rule.step


class NeuMF(Network):
    WEIGHTS = 233_057

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32) for rows in (2000, 1600) * 2)
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())
        self.output = nn.Linear(48, 1)

    def forward(self, users: Tensor, items: Tensor, labels: Tensor) -> Tensor:
        rows = [table(ids) for table, ids in zip(self.tables, (users, items) * 2)]
        both = torch.cat([rows[0] * rows[1], self.layers(torch.cat(rows[2:], 1))], 1)
        return functional.binary_cross_entropy_with_logits(self.output(both)[:, 0], labels)

    def batch(self) -> Sequence[Tensor]:
        labels = (torch.rand(1024) < 0.2).float()
        return torch.randint(2000, [1024]), torch.randint(1600, [1024]), labels


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        heads = [each(x).unflatten(2, (4, -1)).transpose(1, 2) for each in self.maps[:3]]
        mixed = functional.scaled_dot_product_attention(*heads, offsets, 0.1)
        return self.maps[3](mixed.transpose(1, 2).flatten(2))


class Encoder(Network):
    """That of transformer.py."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.WEIGHTS = 24 * width**2 + 2094 * width + 2
        self.words, self.places = nn.Embedding(2000, width), nn.Parameter(torch.randn(64, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))
        self.attentions = nn.ModuleList(_Attention(width) for _ in range(2))
        self.networks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
            for _ in range(2)
        )
        self.drop, self.output = nn.Dropout(0.1), nn.Linear(width, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.drop(self.norms[4](self.words(tokens) + self.places))
        offsets = (tokens < 0).float()[:, None, None] * -1e4
        for layer, (attend, network) in enumerate(zip(self.attentions, self.networks)):
            x = self.norms[2 * layer](x + self.drop(attend(x, offsets)))
            x = self.norms[2 * layer + 1](x + self.drop(network(x)))
        return functional.cross_entropy(self.output(x[:, 0]), tokens[:, 0] % 2)

    def batch(self) -> Sequence[Tensor]:
        return (torch.randint(2000, [8, 64]),)


class _Convolution(nn.Conv2d):
    """Of NHWC images, as in all of the flow."""

    def __init__(self, channels: int, filters: int, side: int) -> None:
        super().__init__(channels, filters, side, padding=side // 2)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _both_elus(x: Tensor) -> Tensor:
    return functional.elu(torch.cat([x, -x], 3))


class _Gated(nn.Module):
    def __init__(self, filters: int, context: int = 0, last_side: int = 1) -> None:
        super().__init__()
        self.first = _Convolution(2 * filters, filters, 3)
        self.context = _Convolution(2 * context, filters, 1) if context else None
        self.last = _Convolution(2 * filters, 2 * filters, last_side)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        hidden = self.first(_both_elus(x))
        if self.context:
            hidden = hidden + self.context(_both_elus(context))
        return x + functional.glu(self.last(_both_elus(hidden)))


class _FlowStep(nn.Module):
    """A norm, a matrix and a coupling, on two halves of this shape, which then change places."""

    def __init__(self, shape: Tuple[int, int, int], context: int = 0) -> None:
        super().__init__()
        channels = shape[2]
        self.gains = nn.ParameterList(torch.ones(shape) for _ in range(2))
        self.biases = nn.ParameterList(torch.zeros(shape) for _ in range(2))
        self.matrices = nn.ParameterList(torch.eye(channels) for _ in range(2))
        self.input, self.gated = _Convolution(channels, 16, 3), _Gated(16, context)
        self.norm, self.output = nn.LayerNorm(16), _Convolution(16, 14 * channels, 3)

    def forward(self, halves: Sequence[Tensor], context: Any) -> Tuple[List[Tensor], Tensor]:
        mapped, volume = [], 0
        for x, gain, bias, matrix in zip(halves, self.gains, self.biases, self.matrices):
            gain = gain.clamp(min=1e-10)
            mapped.append((x * gain + bias) @ matrix)
            determinant = torch.linalg.slogdet(matrix.double())[1].float()
            volume = volume + gain.log().sum() + x.shape[1] * x.shape[2] * determinant
        kept, x = mapped
        outputs = self.output(self.norm(self.gated(self.input(kept), context)))
        gain, shift, logits, means, scales = outputs.unflatten(3, (-1, 14)).split(
            [1, 1, 4, 4, 4], 4
        )
        gain, scales = gain[..., 0].tanh(), scales.clamp(min=-7)
        z = (x[..., None] - means) * torch.exp(-scales)
        softplus = functional.softplus(z)
        above = logits.log_softmax(4) - softplus
        terms = above + z, above, above + z - softplus - scales
        below, above, density = (each.logsumexp(4) for each in terms)
        y = (below - above) * gain.exp() + shift[..., 0]
        return [y, kept], volume + (density - below - above + gain).sum([1, 2, 3])


def _columns(x: Tensor) -> Sequence[Tensor]:
    return x.reshape(len(x), x.shape[1], x.shape[2] // 2, -1).chunk(2, 3)


def _through(steps: nn.ModuleList, halves: Any, like: Tensor, context: Any = None) -> Any:
    total = 0
    for step in steps:
        halves, volume = step(halves, context)
        total = total + volume
    return torch.cat(halves, 3).reshape(like.shape), total


def _normal_log_density(x: Tensor) -> Tensor:
    return -(x.square() + math.log(2 * math.pi)).sum([1, 2, 3]) / 2


class Flow(Network):
    WEIGHTS = 181_252

    def __init__(self) -> None:
        super().__init__()
        self.context = nn.Sequential(_Convolution(6, 8, 3), _Gated(8, last_side=3))
        self.noise = nn.ModuleList([_FlowStep((16, 8, 3), context=8)])
        self.groups = nn.ModuleList(
            nn.ModuleList(_FlowStep(shape) for _ in range(steps))
            for shape, steps in [((16, 8, 3), 4), ((8, 8, 6), 2), ((8, 4, 12), 2)]
        )

    def forward(self, images: Tensor) -> Tensor:
        noise, context = torch.randn_like(images), torch.cat(_columns(images / 256 - 0.5), 3)
        u, total = _through(self.noise, _columns(noise), noise, self.context(context))
        slopes = functional.softplus(u) + functional.softplus(-u)
        shares = 0.05 + 0.9 / 256 * (images + u.sigmoid())
        above, below = shares.log(), torch.log1p(-shares)
        total = total - _normal_log_density(noise) - (slopes + above + below).sum([1, 2, 3])
        x, first = _through(self.groups[0], _columns(above - below), images)
        x = functional.pixel_unshuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        x, second = _through(self.groups[1], x.chunk(2, 3), x)
        x, third = _through(self.groups[2], _columns(x), x)
        total = total + first + second + third + _normal_log_density(x)
        return -total.mean() / (images[0].numel() * math.log(2))

    def batch(self) -> Sequence[Tensor]:
        return (torch.randint(256, [4, 16, 16, 3]).float(),)

    def updater(self) -> Callable[[], Any]:
        weights, descend = list(self.parameters()), super().updater()
        averages = [each.detach().clone() for each in weights]

        @torch.no_grad()
        def update() -> None:
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            descend()
            torch._foreach_lerp_(averages, weights, 0.01)

        return update


NETWORKS: Dict[str, Callable[[], Network]] = {
    "unet": UNet,
    "ncf": NeuMF,
    "flow": Flow,
    "encoder-128": lambda: Encoder(128),
    "encoder-256": lambda: Encoder(256),
}
