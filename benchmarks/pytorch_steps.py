"""Times the steps of pytorch_networks.py.

A program for the Python that has PyTorch, which has no gradwire. One rank can go the ways `eager`
and `compiled`. For several, a way is a hook, or `averaging`: post-local SGD's step, with the
average that ends a period. The batches are ready before the step, so it does less than the job.
Like a job, it leaves events once it trains, and a result.json.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from benchmarks.pytorch_networks import NETWORKS

_WARM_UP_STEPS = _FEWEST_STEPS = 5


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


def _median_step(args: argparse.Namespace, way: str, layout: str) -> float:
    model = network = NETWORKS[args.network]().to(memory_format=getattr(torch, layout))
    weights = sum(each.numel() for each in network.parameters())
    assert weights == network.WEIGHTS, weights
    update = network.updater()
    if way == "compiled":
        model = torch.compile(network, dynamic=False)
        # The others' Adam is one kernel already.
        update = torch.compile(update) if args.network == "unet" else update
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
    steps = max(_FEWEST_STEPS, round(args.seconds / typical))
    (args.model_dir / "events.none").touch()
    return _slowest(statistics.median(step() for _ in range(steps)))


def _slowest(seconds: float) -> float:
    value = torch.tensor(seconds)
    if distributed.is_initialized():
        distributed.all_reduce(value, distributed.ReduceOp.MAX)
    return float(value)


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # As TensorFlow's threads do.
    args.model_dir.mkdir(exist_ok=True)
    if args.ranks > 1:
        store = (args.model_dir / "rendezvous").as_uri()
        distributed.init_process_group("gloo", store, rank=args.rank, world_size=args.ranks)
    ways = {way: min(_median_step(args, way, each) for each in args.layouts) for way in args.ways}
    if args.rank == 0:
        result = {"ways": ways, "step_seconds": min(ways.values())}
        (args.model_dir / "result.json").write_text(json.dumps(result))
    if args.ranks > 1:
        distributed.barrier()
        os._exit(0)  # Gloo's threads may abort a process that ends in order.


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("ways", nargs="+")
    parser.add_argument("--layouts", nargs="+", required=True)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--model-dir", type=Path, required=True)
    main(parser.parse_args())
