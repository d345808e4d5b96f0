"""A model function in PREDICT mode behind its serving inputs, and its export as a SavedModel."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable, Dict, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.aliases import cause_of, directory_alias
from gradwire.errors import DataError, UsageError, warn
from gradwire.files import StorageError
from gradwire.graphs import upstream
from gradwire.training import datasets
from gradwire.training.held_out import named_predictions
from gradwire.training.task import Task

_PARTS = ("saved_model.pb", "variables", "assets")


class ServingGraph:
    """Built in the default graph. `build_features` builds those of a held-out batch."""

    def __init__(self, task: Task, build_features: Callable[[], Any]) -> None:
        datasets.seed_everything(task.params["seed"])
        self._alternatives: Dict[str, Dict[str, tf.Tensor]] = {}
        self._has_receiver = task.defines("serving_input_receiver_fn")
        # Such a task has no Estimator to agree with, and gives an output its own inputs.
        self._pairs_by_name = task.defines("open_data")
        if self._has_receiver:
            receiver = task.serving_input_receiver_fn()
            self.inputs, features = _received(receiver)
            self._alternatives = receiver.receiver_tensors_alternatives or {}
        else:
            with tf.Graph().as_default():
                example = build_features()
            self.inputs, features = _placeholders_like(example)
        self.spec = datasets.build_model(task, features, None, datasets.Modes.PREDICT)
        self.outputs = named_predictions(self.spec)

    def signature(self, name: Optional[str]) -> Tuple[Dict[str, tf.Tensor], Dict[str, tf.Tensor]]:
        """Its inputs and outputs. None stands for the predictions."""
        if name is None:
            return self.inputs, self.outputs
        own = self._alternatives.get(name, self.inputs)
        inputs = own if isinstance(own, dict) else {"input": own}
        return inputs, self.spec.export_outputs[name].outputs

    def export(self, session: tf.Session, out: Path, is_versioned: bool = False) -> Path:
        """Replaces an earlier export, or adds a version in a numbered folder. Returns its place."""
        if is_versioned and (out / _PARTS[0]).exists():
            raise UsageError(f"{out} holds an export without versions. Choose another --out.")
        for folder in _PARTS[1:]:
            if (out / folder).exists() and not (out / _PARTS[0]).exists():
                raise DataError(
                    f"{out} has a `{folder}` that is not a SavedModel's. Choose another --out."
                )
        self._warn_of_python()
        try:
            out.mkdir(parents=True, exist_ok=True)
            with directory_alias(out) as alias, tempfile.TemporaryDirectory(dir=alias) as workspace:
                built = Path(workspace) / "model"
                self._write(session, built)
                if is_versioned:  # In one move, since a server may be watching.
                    numbers = [int(name) for name in os.listdir(alias) if name.isdecimal()]
                    version = str(max(numbers, default=0) + 1)
                    built.rename(alias / version)
                    return out / version
                for name in _PARTS:
                    shutil.rmtree(alias / name, ignore_errors=True)
                    if (built / name).exists():
                        os.replace(built / name, alias / name)
        except (OSError, tf.errors.OpError) as error:
            raise StorageError(f"Cannot write the export to {out}: {cause_of(error)}.") from None
        return out

    def _write(self, session: tf.Session, folder: Path) -> None:
        builder = tf.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            self._signatures(),
            assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS),
            main_op=self._on_loading(),
            clear_devices=True,
            strip_default_attrs=True,
        )
        builder.save()

    def _signatures(self) -> Dict[str, Any]:
        """Those of Estimator's export, which leaves out an output that cannot take the inputs."""
        outputs, alternatives = dict(self.spec.export_outputs), dict(self._alternatives)
        signatures = {}
        paired = set(outputs) & set(alternatives) if self._pairs_by_name else set()
        for name in paired:
            inputs, output = alternatives.pop(name), outputs.pop(name)
            signatures.update(compat.signatures_for(inputs, {name: output}))
        signatures.update(compat.signatures_for(self.inputs, outputs, alternatives))
        if not self._has_receiver:  # A classification takes only one string, and no features.
            signatures.setdefault(
                tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY,
                tf.saved_model.predict_signature_def(self.inputs, self.outputs),
            )
        return signatures

    def _on_loading(self) -> Optional[tf.Operation]:
        """Sets up what no checkpoint holds, as in Estimator's export."""
        if self.spec.scaffold.local_init_op is not None:
            return tf.group(self.spec.scaffold.local_init_op)
        starts = [variable.initializer for variable in tf.local_variables()]
        starts += tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        return tf.group(starts) if starts else None

    def _warn_of_python(self) -> None:
        ops = upstream(tensor.op for tensor in self.outputs.values())
        calls = sorted(op.name for op in ops if "PyFunc" in op.type)
        if calls:
            warn(f"The op {calls[0]!r} calls Python, so no other process can run this export.")


def _received(receiver: Any) -> Tuple[Dict[str, tf.Tensor], Any]:
    if not hasattr(receiver, "receiver_tensors"):
        raise UsageError(
            "serving_input_receiver_fn must return a tf.estimator.export.ServingInputReceiver; "
            f"got {receiver!r}."
        )
    return dict(receiver.receiver_tensors), receiver.features


def _placeholders_like(features: Any) -> Tuple[Dict[str, tf.Tensor], Any]:
    """Named by the features' keys; or `input`; or `input_0`, `input_1` and so on."""
    parts = tf.nest.flatten(features)
    names = ["input"] if len(parts) == 1 else [f"input_{place}" for place in range(len(parts))]
    if isinstance(features, dict) and len(features) == len(parts):
        names = [str(key) for key in sorted(features)]
    inputs = {}
    for name, part in zip(names, parts):
        if isinstance(part, tf.RaggedTensor):
            raise UsageError(
                f"The feature {name} is ragged, which no signature can be. Write a "
                "serving_input_receiver_fn."
            )
        shape = [None, *part.shape.as_list()[1:]] if part.shape.ndims else part.shape
        make = tf.sparse_placeholder if isinstance(part, tf.SparseTensor) else tf.placeholder
        inputs[name] = make(
            part.dtype, shape, re.sub(r"[^A-Za-z0-9]+", "_", name).lstrip("_") or None
        )
    return inputs, tf.nest.pack_sequence_as(features, list(inputs.values()))
