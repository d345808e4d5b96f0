"""The default U-Net job's step in PyTorch: its network, loss, weight decay and optimizer.

A script for the Python that has PyTorch, which has no gradwire. Each rank runs
`pytorch_steps.py OUT.json RANK RANKS [HOOK ...]`, and the first writes each hook's median step.
The hook `averaging` is post-local SGD's step, with the average that ends a period.
Its batches are ready before the step, so it does less than the job.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Sequence

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn import functional

_DOWN = (32, 32, 64, 128)
_UP = ((256, 256, 128), (128, 64, 64), (64, 32, 32), (32, 16, 16))
_PARAMETERS = 1_850_305
_WARM_UP_STEPS, _FEWEST_STEPS, _SECONDS = 5, 5, 2.0


def _twice(channels: int, first: int, second: int) -> nn.Module:
    layers = [nn.Conv2d(channels, first, 3, padding=1), nn.Conv2d(first, second, 3, padding=1)]
    return nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_twice, (1, *_DOWN), _DOWN, _DOWN))
        self.up, self.enlarge, channels = nn.ModuleList(), nn.ModuleList(), _DOWN[-1]
        for (first, second, enlarged), skip in zip(_UP, reversed(_DOWN)):
            self.up.append(_twice(channels, first, second))
            self.enlarge.append(nn.Conv2d(second, enlarged, 2, padding="same"))
            channels = enlarged + skip
        self.output = nn.Sequential(_twice(channels, 32, 32), nn.Conv2d(32, 1, 1))

    def forward(self, net: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(net))
            net = functional.max_pool2d(skips[-1], 2)
        for block, enlarge in zip(self.up, self.enlarge):
            net = functional.interpolate(block(net), scale_factor=2)
            net = torch.cat([functional.relu(enlarge(net), inplace=True), skips.pop()], 1)
        return self.output(net)


def _distributed(network: nn.Module, hook: str) -> nn.Module:
    # Over Gloo, PowerSGD's collectives for two buckets can start in another order on each rank.
    megabytes = 100 if hook == "PowerSGD" else None
    wrapped = nn.parallel.DistributedDataParallel(
        network, bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )
    if hook == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped


def _median_step(hook: str, layout: Any) -> float:
    network = UNet().to(memory_format=layout)
    assert sum(each.numel() for each in network.parameters()) == _PARAMETERS
    model = network if hook in ("alone", "averaging") else _distributed(network, hook)
    averager = PeriodicModelAverager(period=1) if hook == "averaging" else None
    optimizer = torch.optim.RMSprop(model.parameters(), 6e-4, 0.9, weight_decay=1e-5, centered=True)

    def step() -> float:
        images = (2 * torch.rand(2, 1, 64, 64) - 1).to(memory_format=layout)
        masks = (images > 0.9).float()
        started = time.perf_counter()
        optimizer.zero_grad()
        logits = model(images)
        found = torch.sigmoid(logits)
        dice = (2 * (found * masks).sum() + 1) / (found.sum() + masks.sum() + 1)
        (1 - dice + functional.binary_cross_entropy_with_logits(logits, masks)).backward()
        optimizer.step()
        if averager:
            averager.average_parameters(model.parameters())
        return time.perf_counter() - started

    typical = _slowest([step() for _ in range(_WARM_UP_STEPS)][-1])
    steps = max(_FEWEST_STEPS, round(_SECONDS / typical))
    return _slowest(statistics.median(step() for _ in range(steps)))


def _slowest(seconds: float) -> float:
    value = torch.tensor(seconds)
    if distributed.is_initialized():
        distributed.all_reduce(value, distributed.ReduceOp.MAX)
    return float(value)


def main(out: Path, rank: int, ranks: int, hooks: Sequence[str]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # As TensorFlow's threads do.
    if ranks > 1:
        store = out.with_name("rendezvous").as_uri()
        distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    layouts = torch.channels_last, torch.contiguous_format
    hooks = hooks or (("dense", "fp16", "PowerSGD") if ranks > 1 else ("alone",))
    seconds = {
        f"PyTorch {hook}": min(_median_step(hook, layout) for layout in layouts) for hook in hooks
    }
    if rank == 0:
        out.write_text(json.dumps(seconds))
    if ranks > 1:
        distributed.barrier()
        os._exit(0)  # Gloo's threads may abort a process that ends in order.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
