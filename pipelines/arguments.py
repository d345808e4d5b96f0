"""The arguments of `Pipeline`, read from a script's flags and from keywords."""

import os
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Union

from gradwire.arguments import whole
from gradwire.errors import UsageError, did_you_mean


class Arguments(NamedTuple):
    """docs/pipelines.md describes each."""

    dataset_dir: Union[None, str, "os.PathLike[str]"] = None
    dataset_name: Optional[str] = None
    dataset: object = None
    dataset_split_name: str = "train"
    on_bad_record: str = "fail"

    model_name: Optional[str] = None
    preprocessing_name: Optional[str] = None
    preprocessing_fn: Optional[Callable[..., object]] = None
    fast_mode: bool = True
    image_size: Optional[int] = None
    channels: Optional[int] = None

    batch_size: int = 32
    seed: int = 0
    num_epochs: Optional[int] = None
    training: bool = True

    arch: Optional[str] = None
    num_pre: Optional[int] = None
    num_workers: Optional[int] = None
    also_compute: Optional[bool] = None
    delivery: str = "shard"

    num_data_readers: Optional[int] = None
    num_batching_threads: int = 1
    batch_queue_size: int = 4
    block_bytes: Optional[int] = None
    train_dir: Union[None, str, "os.PathLike[str]"] = None


# A script's flags of these names usually mean something else.
_KEYWORD_ONLY = ("dataset", "training", "preprocessing_fn")
_LEAST = {
    **dict.fromkeys(("batch_size", "num_epochs", "image_size", "channels", "num_workers"), 1),
    **dict.fromkeys(("num_data_readers", "batch_queue_size", "block_bytes"), 1),
    **dict.fromkeys(("num_pre", "seed"), 0),
}


def read_arguments(flags: object, keywords: Mapping[str, object]) -> Arguments:
    """Keywords win over flags. A flag that is missing or None has its default."""
    for name in keywords:
        if name not in Arguments._fields:
            hint = did_you_mean(name, Arguments._fields) or f" It has {Arguments._fields}."
            raise UsageError(f"Pipeline has no argument {name!r}.{hint}")
    given: Dict[str, Any] = {
        name: flags.get(name) if isinstance(flags, Mapping) else getattr(flags, name, None)
        for name in Arguments._fields
        if name not in _KEYWORD_ONLY
    }
    given = {name: value for name, value in {**given, **keywords}.items() if value is not None}
    for name, least in _LEAST.items():
        if name in given:
            given[name] = whole(name, given[name], least)
    arguments = Arguments(**given)
    if arguments.on_bad_record not in ("fail", "skip"):
        raise UsageError(f"on_bad_record must be fail or skip, got {arguments.on_bad_record!r}.")
    if arguments.dataset_split_name not in ("train", "validation", "val", "test"):
        raise UsageError(
            "dataset_split_name must be train, or validation or test for the held-out examples; "
            f"got {arguments.dataset_split_name!r}."
        )
    return arguments
