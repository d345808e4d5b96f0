"""Times the steps of pytorch_networks.py.

A script for the Python that has PyTorch, which has no gradwire. Each rank runs
`-m benchmarks.pytorch_steps OUT.json NETWORK RANK RANKS WAY ...`, and the first writes each way's median step.
One rank can go `eager` or `compiled`. For several, a way is a hook, or `averaging`: post-local SGD's
step, with the average that ends a period. The batches are ready before the step, so it does less
than the job.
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

from benchmarks.pytorch_networks import NETWORKS

_WARM_UP_STEPS, _FEWEST_STEPS, _SECONDS = 5, 5, 2.0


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


def _median_step(name: str, way: str, layout: Any) -> float:
    model = network = NETWORKS[name]().to(memory_format=layout)
    weights = sum(each.numel() for each in network.parameters())
    assert weights == network.WEIGHTS, weights
    update = network.updater()
    if way == "compiled":
        model = torch.compile(network, dynamic=False)
        # The others' Adam is one kernel already.
        update = torch.compile(update) if name == "unet" else update
    elif way not in ("eager", "averaging"):
        model = _distributed(network, way)
    averager = PeriodicModelAverager(period=1) if way == "averaging" else None

    def step() -> float:
        batch = network.batch()
        started = time.perf_counter()
        network.zero_grad()
        model(*batch).backward()
        update()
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


def main(out: Path, name: str, rank: int, ranks: int, ways: Sequence[str]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # As TensorFlow's threads do.
    if ranks > 1:
        store = out.with_name("rendezvous").as_uri()
        distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    layouts = [torch.channels_last, torch.contiguous_format][: 2 if name == "unet" else 1]
    seconds = {
        f"PyTorch {way}": min(_median_step(name, way, layout) for layout in layouts) for way in ways
    }
    if rank == 0:
        out.write_text(json.dumps(seconds))
    if ranks > 1:
        distributed.barrier()
        os._exit(0)  # Gloo's threads may abort a process that ends in order.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
