"""Preprocessing that the user has written in TensorFlow ops."""

import inspect
import re
from typing import Callable, Dict, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.compat import as_function
from gradwire.errors import DataError, GradwireError, UsageError, warn
from gradwire.graphs import private_session
from gradwire.pipelines.classification.decoding import record_pixels
from gradwire.pipelines.classification.labelled import LabelledImages
from gradwire.pipelines.segmentation.samples import Sample
from gradwire.pipelines.source import ExampleSource, Signature

_Inputs = Dict[str, Tuple[np.dtype, Tuple[Optional[int], ...]]]

_VARIABLE_OPS = {"Variable", "VariableV2", "VarHandleOp"}
_STATEFUL_RANDOM_OP = re.compile(r"Random|(Parameterized)?TruncatedNormal|Multinomial|SampleDist")
_OWN_TENSORS = "It runs in a graph of its own, so it must make every tensor that it uses."


class UserFunction:
    """`function(*inputs, seed)`, built once. It returns one tensor for each input."""

    def __init__(self, function: Callable[..., object], inputs: _Inputs) -> None:
        self._name = f"The preprocessing function {getattr(function, '__name__', function)}"
        with tf.Graph().as_default() as graph:
            fed = [tf.placeholder(dtype, shape, name) for name, (dtype, shape) in inputs.items()]
            fed.append(tf.placeholder(tf.int64, [2], "seed"))
            results = self._build(function, fed, list(inputs))
            self.signature: Signature = {
                name: self._describe(name, result, graph) for name, result in zip(inputs, results)
            }
            self._check_state(graph)
            # One tensor cannot be both fed and fetched.
            outputs = [tf.identity(result) for result in results]
            session = private_session(graph)
            session.run(tf.tables_initializer())
        self._run = as_function(session, fed, outputs)

    def __call__(
        self, inputs: Sequence[np.ndarray], seed: int, place: str
    ) -> Dict[str, np.ndarray]:
        try:
            results = self._run(*map(np.ascontiguousarray, inputs), np.array([seed, 0], np.int64))
        except tf.errors.OpError as error:
            # Not a DataError: skipping would hide a fault of the function's.
            raise GradwireError(f"{self._name} failed on {place}: {error.message}") from None
        example = dict(zip(self.signature, map(np.asarray, results)))
        for name, (_, shape) in self.signature.items():
            if example[name].shape != shape:
                raise GradwireError(
                    f"{self._name} declares the {name} to be {list(shape)}, but made it "
                    f"{list(example[name].shape)} for {place}."
                )
        return example

    def _build(
        self, function: Callable[..., object], fed: Sequence[tf.Tensor], names: Sequence[str]
    ) -> Sequence[tf.Tensor]:
        try:
            inspect.signature(function).bind(*fed)
        except TypeError:
            raise UsageError(f"{self._name} must take ({', '.join(names)}, seed).") from None
        try:
            returned = function(*fed)
        except ValueError as error:
            if "graph" not in str(error):
                raise
            raise UsageError(
                f"{self._name} uses a tensor of another graph. {_OWN_TENSORS}"
            ) from error
        results = returned if isinstance(returned, (tuple, list)) else [returned]
        if len(results) != len(names) or not all(isinstance(one, tf.Tensor) for one in results):
            raise UsageError(
                f"{self._name} must return the {' and the '.join(names)} as tensors, but returned "
                f"{returned!r}."
            )
        return results

    def _describe(
        self, name: str, result: tf.Tensor, graph: tf.Graph
    ) -> Tuple[np.dtype, Tuple[int, ...]]:
        if getattr(result, "graph", None) is not graph:
            raise UsageError(f"{self._name} returns a tensor of another graph. {_OWN_TENSORS}")
        if not result.shape.is_fully_defined():
            raise UsageError(
                f"{self._name} gives the {name} the shape {result.shape}, which must be fully "
                "known. Resize or crop it to a fixed size, or call set_shape."
            )
        if not (result.dtype.is_floating or result.dtype.is_integer or result.dtype.is_bool):
            raise UsageError(f"{self._name} must return numbers, not {result.dtype.name}.")
        return np.dtype(result.dtype.as_numpy_dtype), tuple(result.shape.as_list())

    def _check_state(self, graph: tf.Graph) -> None:
        definition = graph.as_graph_def()
        bodies = [definition.node, *(inner.node_def for inner in definition.library.function)]
        ops = {node.op for body in bodies for node in body}
        if ops & _VARIABLE_OPS:
            raise UsageError(
                f"{self._name} makes variables, which nothing would train or save. Use constants, "
                "or move that step into the model."
            )
        random = sorted(filter(_STATEFUL_RANDOM_OP.match, ops))
        if random:
            warn(
                f"{self._name} uses stateful random ops ({', '.join(random)}), so its examples "
                "differ from run to run and a resumed job is not exact. Use tf.random.stateless_* "
                "with its seed argument."
            )


class FunctionImageSource(ExampleSource):
    """Gives `function(image, seed)` as the `image`, and a `label`."""

    def __init__(
        self, images: LabelledImages, function: Callable[..., object], channels: int
    ) -> None:
        self._images, self._channels = images, channels
        sides = images.shape[:2] if images.shape else (None, None)
        self._function = UserFunction(function, {"image": (images.dtype, (*sides, channels))})
        self.signature = {**self._function.signature, "label": (np.dtype(np.int64), ())}

    def __len__(self) -> int:
        return len(self._images)

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        record = self._images.read(index)._replace(recurs=True)
        pixels, shape = record_pixels(record, self._channels), self._images.shape
        if shape and pixels.shape[:2] != shape[:2]:
            raise DataError(f"{record.place}: has shape {pixels.shape}, unlike the rest: {shape}.")
        example = self._function([pixels], seed, record.place)
        return {**example, "label": np.array(record.label, np.int64)}


class FunctionMaskSource(ExampleSource):
    """Gives `function(image, mask, seed)` of whole images, and the `label` 1 for defective ones."""

    def __init__(
        self, samples: Sequence[Sample], function: Callable[..., object], channels: int
    ) -> None:
        self._samples = samples
        uint8 = np.dtype(np.uint8)
        self._function = UserFunction(
            function, {"image": (uint8, (None, None, channels)), "mask": (uint8, (None, None, 1))}
        )
        self.signature = {**self._function.signature, "label": (np.dtype(np.int32), ())}

    def __len__(self) -> int:
        return len(self._samples)

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        sample = self._samples[index]
        image, mask = sample.load()
        example = self._function([image, mask[..., None]], seed, sample.name)
        return {**example, "label": np.array(sample.defective, np.int32)}
