"""Flow++ from Python: training and evaluation of your own flow, and images to latents and back.

`train` and `evaluate` run on every rank of the job. `encode` and `decode` need no other rank.
"""

import contextlib
import math
import os
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, Union

import horovod.tensorflow as horovod
import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import arguments
from gradwire.checkpoints.store import Store
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.estimators.flow.log import LoggedFlowTask, TrainingLog
from gradwire.estimators.flow.params import PARAMS, PRESETS
from gradwire.estimators.flow.task import FlowTask
from gradwire.estimators.flow.trained import TrainedFlow
from gradwire.estimators.image_grid import tiled, write_png
from gradwire.files import user_path
from gradwire.gathering.values import allgather_object
from gradwire.jobs.spec import JobSpec
from gradwire.models.flow.base import Flow
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.io.downloads import locate
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order, steps_per_epoch
from gradwire.pipelines.transport.feed import Feed
from gradwire.training import loop
from gradwire.training.params import Params, defaults_in
from gradwire.training.task import TaskData
from gradwire.training.trained import Model, ModelOptions, restored

Place = Union[str, "os.PathLike[str]"]
Constructor = Callable[[], Tuple[Flow, Flow]]

_SAMPLES = 64


def encode(
    images: Any, model_dir: Place, flow_constructor: Optional[Constructor] = None
) -> np.ndarray:
    """The latents of NHWC images of whole numbers from 0 to 255, in the images' shape.

    With a `flow_constructor`, `model_dir` may also be one checkpoint.
    """
    images = _batch("images", images)
    if not np.array_equal(images, np.clip(np.rint(images), 0, 255)):
        raise UsageError("The images must hold whole numbers from 0 to 255.")
    with _trained(model_dir, flow_constructor, images) as flow:
        return flow.encode(images)


def decode(
    latents: Any, model_dir: Place, flow_constructor: Optional[Constructor] = None
) -> np.ndarray:
    """Undoes `encode`, to uint8 images. Standard normal latents give samples."""
    latents = _batch("latents", latents)
    with _trained(model_dir, flow_constructor, latents) as flow:
        return flow.decode(latents)


def train(
    *,
    flow_constructor: Constructor,
    logdir: Place,
    lr_schedule: Callable[[int], float],
    dropout_p: float,
    seed: int,
    init_bs: int,
    total_bs: int,
    ema_decay: float,
    steps_per_log: int,
    epochs_per_val: int,
    max_grad_norm: Optional[float],
    dtype: tf.DType = tf.float32,
    dataset: Place = "cifar10",
    scale_loss: Optional[float] = None,
    scale_grad: Optional[float] = None,
    restore_checkpoint: Optional[Place] = None,
    steps_per_extra_samples: Optional[int] = None,
    grace: Any = None,
    max_steps: Optional[int] = None,
    epochs: Optional[int] = None,
    image_size: int = 32,
    inversion_images: int = 64,
    report_samples: int = _SAMPLES,
) -> List[Dict[str, Any]]:
    """Trains until `max_steps` or `epochs`, or for ever. Returns the records that it logged.

    It resumes from `logdir`. If that has no checkpoint, `restore_checkpoint` gives the first
    weights. docs/flow.md describes the other arguments.
    """
    if not callable(lr_schedule):
        raise UsageError(f"lr_schedule must be a function of the step; got {lr_schedule!r}.")
    arguments.count("steps_per_log", steps_per_log)
    arguments.count("epochs_per_val", epochs_per_val)
    for name, count in (
        ("steps_per_extra_samples", steps_per_extra_samples),
        ("max_steps", max_steps),
        ("epochs", epochs),
    ):
        if count is not None:
            arguments.count(name, count)
    batch_size, group = _per_rank(total_bs), Group()
    precision = _precision(dtype)
    params, data = _open(
        dataset,
        flow_constructor=flow_constructor,
        lr_schedule=lr_schedule,
        dropout_rate=dropout_p,
        seed=seed,
        init_batch_size=init_bs,
        batch_size=batch_size,
        ema_decay=ema_decay,
        max_grad_norm=max_grad_norm or 0,
        precision=precision,
        loss_scale="dynamic" if precision == "fp16" and not scale_loss else None,
        scale_loss=scale_loss or 0,
        scale_grad=scale_grad or 0,
        grace=grace,
        image_size=image_size,
        inversion_images=inversion_images,
        report_samples=report_samples,
    )
    epoch = steps_per_epoch(len(data.training), batch_size, group.size)
    last = min(max_steps or math.inf, (epochs or math.inf) * epoch)
    periods = [epochs_per_val * epoch, *filter(None, [steps_per_extra_samples])]
    directory = user_path(logdir)
    directory.mkdir(parents=True, exist_ok=True)
    first_weights = user_path(restore_checkpoint) if restore_checkpoint else None
    log = TrainingLog(directory, steps_per_log, epoch, total_bs)
    plan = loop.TrainingPlan(directory, init_from=first_weights)

    step = allgather_object(max(Store(directory).steps(), default=0))[0]
    while step < last:
        # Resuming is exact, so stopping to validate changes nothing.
        pause = int(min(last, *((step // period + 1) * period for period in periods)))
        task = LoggedFlowTask({**params, "steps": pause}, log)
        feed = Feed(ExampleInput(data.training, Order(seed, batch_size)), Split(group.size))
        with tf.Graph().as_default():
            step = loop.train(task, data, feed, loop.Context(group), plan, [log]).steps
        with Model(task, directory, ModelOptions(lambda: data)) as model:
            if step % periods[0] == 0 or step >= last:
                log.validated(step, task.evaluate(model))
            elif report_samples:
                log.sampled(step, tiled(task.sample(model, report_samples, seed)))
    return log.records


def evaluate(
    *,
    flow_constructor: Constructor,
    seed: int,
    restore_checkpoint: Place,
    total_bs: int = 1024,
    iw_samples: int = 4096,
    dtype: tf.DType = tf.float32,
    dataset: Place = "cifar10",
    samples_filename: Optional[Place] = None,
    image_size: int = 32,
    iw_images: Optional[int] = None,
    inversion_images: int = 64,
) -> Dict[str, Optional[float]]:
    """Prints and returns the single-draw and the importance-weighted bound, in bits per dimension.

    The latter is over the first `iw_images` held-out images, by default all. The ranks make
    `total_bs` of an image's draws at a time.
    """
    batch_size = _per_rank(total_bs)
    if arguments.count("iw_samples", iw_samples) % total_bs:
        raise UsageError(
            f"iw_samples must be a multiple of total_bs, got {iw_samples} and {total_bs}."
        )
    params, data = _open(
        dataset,
        flow_constructor=flow_constructor,
        seed=seed,
        inference_precision=_precision(dtype),
        iw_samples=iw_samples,
        iw_batch_size=batch_size,
        image_size=image_size,
        inversion_images=inversion_images,
        report_samples=_SAMPLES if samples_filename else 0,
    )
    task = FlowTask({**params, "iw_images": len(data.held_out) if iw_images is None else iw_images})
    with Model(
        task, user_path(restore_checkpoint), ModelOptions(lambda: data, is_thorough=True)
    ) as model:
        evaluated = task.evaluate(model)
    if Group().rank == 0:
        if samples_filename:
            write_png(Path(samples_filename), *evaluated.pictures[0].panels.values())
        print("  ".join(f"{name} {value}" for name, value in evaluated.metrics.items()), flush=True)
    return evaluated.metrics


def _per_rank(total_bs: int) -> int:
    if not horovod.is_initialized():
        hvd.init()
    ranks = Group().size
    if arguments.count("total_bs", total_bs) % ranks:
        raise UsageError(f"total_bs must be a multiple of the {ranks} ranks, got {total_bs}.")
    return total_bs // ranks


def _precision(dtype: tf.DType) -> str:
    if dtype not in (tf.float32, tf.float16):
        raise UsageError(f"dtype must be tf.float32 or tf.float16, got {dtype!r}.")
    return "fp16" if dtype == tf.float16 else "fp32"


def _open(dataset: Place, **given: Any) -> Tuple[Params, TaskData]:
    params = {**defaults_in(PARAMS), **PRESETS["reference"], **given}
    task = FlowTask(params)
    data = task.open_data(locate(dataset), skip_bad_records=False)
    return {**params, **data.derived_params}, data


def _batch(name: str, values: Any) -> np.ndarray:
    array: np.ndarray = np.asarray(values, np.float32)
    if array.ndim != 4:
        raise UsageError(f"The {name} must be [count, height, width, channels]; got {array.shape}.")
    if not np.isfinite(array).all():
        raise UsageError(f"The {name} hold a NaN or an infinity.")
    return array


def _trained(
    model_dir: Place, constructor: Optional[Constructor], batch: np.ndarray
) -> TrainedFlow:
    path, shape = user_path(model_dir), list(batch.shape[1:])

    @contextlib.contextmanager
    def restore() -> Iterator[tf.Session]:
        with restored(path) as (session, _):
            yield session

    if constructor is not None:
        return TrainedFlow({"flow_constructor": constructor, "image_shape": shape}, restore)
    saved = JobSpec.load(path)
    if saved.model != "flow":
        raise UsageError(f"{path} holds a {saved.model}, not a flow.")
    params = saved.task(trains=False).params
    if params["image_shape"] != shape:
        raise UsageError(f"{path} models images of {params['image_shape']}; got {shape}.")
    return TrainedFlow(params, restore)
