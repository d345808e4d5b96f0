"""Input pipelines: data formats, preprocessing, queues, and the roles of ranks."""

import importlib
from typing import Any

# Imported on first use, so that the command line can read `split` without TensorFlow.
_PUBLIC = {
    "ExampleSource": "batches",
    "MakeTFRecords": "raw_records",
    "Pipeline": "pipeline",
    "create_qr": "queues",
    "make_tfrecords_from_arrs": "raw_records",
    "read_and_decode": "raw_records",
    "read_arrs_from_tfrecords": "raw_records",
}

__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
