"""`--model unet`: defect segmentation."""

from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError, warn
from gradwire.estimators.image_inputs import ImageTask, require_path
from gradwire.estimators.unet import auto, encoder, evaluation, serving
from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.estimators.unet.operating_point import OperatingPoint
from gradwire.estimators.unet.params import PARAMS, PRESETS
from gradwire.estimators.unet.prediction import predict_files
from gradwire.models import resnet_unet
from gradwire.models.normalization import Z_SCORE, normalize
from gradwire.pipelines.io.conventions import Conventions
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.folder import open_folder
from gradwire.pipelines.segmentation.generated import generated_set
from gradwire.pipelines.segmentation.mask_rules import check_setting
from gradwire.pipelines.segmentation.predictions import EXTRAS
from gradwire.pipelines.segmentation.reading import FolderOptions
from gradwire.pipelines.segmentation.samples import SegmentationSet
from gradwire.training.params import Params
from gradwire.training.task import (
    Choice,
    Constraints,
    Evaluation,
    Outputs,
    TaskData,
    TrainedModel,
    Weights,
)

_POOR_DICE, _POOR_RATE = 0.5, 0.5


class UNetTask(ImageTask):
    PARAMS, PRESETS = PARAMS, PRESETS
    METRICS = {"dice_defective": "max", "iou_defective": "max"}
    TITLES = evaluation.TITLES
    OPTIONS = EXTRAS

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        _check_together(params)
        self._class_names: Sequence[str] = params.get("class_names", ())
        self._exported_point = OperatingPoint()

    def choose_params(
        self, path: Optional[Path], skip_bad_records: bool, given: Constraints
    ) -> Mapping[str, Choice]:
        def images(channels: int) -> SegmentationSet:
            changes = {"input_channels": channels, "validation_share": 0}
            return _open(path, skip_bad_records, {**self.params, **changes})

        return auto.choose(images, self.params, given)

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on the seed, so jobs can be compared."""
        params, images = self.params, _open(path, skip_bad_records, self.params)
        crops = CropOptions(
            params["crop_size"],
            params["crops_per_image"],
            params["defect_crop_share"],
            params["augmentation"],
            params["shrink"],
            params["jitter"],
            params["input_normalization"] == Z_SCORE,
            params["defect_crop_tries"],
        )
        derived = images.conventions.derived_params()
        if images.class_names:
            derived["class_names"] = list(images.class_names)
        return TaskData(
            CropSource(images.training, params["input_channels"], crops),
            images.held_out,
            images.description,
            images.fingerprint,
            images.skipped,
            derived,
            images.validation,
        )

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        if mode == tf.estimator.ModeKeys.PREDICT:
            # In NHWC, so that an export runs well on any host.
            return serving.predict(self._network("NHWC"), features, params, self._exported_point)
        return self._network(params["compute_format"])(features, labels, mode, params)

    def model_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        name, pixels = self.params["input_normalization"], tf.cast(batch["image"], tf.float32)
        masks = tf.cast(batch["mask"], tf.float32) / 255
        classes = [batch["classes"]] if "classes" in batch else []
        return (normalize(name, pixels, batch.get("moments")), masks, *classes), batch["label"]

    def serving_input_receiver_fn(self) -> Any:
        shape = [None, None, None, self.params["input_channels"]]
        return serving.receiver(*self.served_images(tf.uint8, shape))

    def pretrained_weights(self, drawn: Weights) -> Weights:
        source, prefix = self.params["encoder"], "UNet_v1/encoder/"
        if source == encoder.NONE:
            return {}
        weights = encoder.read_encoder(source, self.params["input_channels"])
        shapes = {
            name[len(prefix) :]: drawn[name].shape for name in drawn if name.startswith(prefix)
        }
        encoder.require_fit(source, weights, shapes)
        return {prefix + name: value for name, value in weights.items()}

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """A pixel's median is above a threshold if most members put it there."""
        median = np.median([one["probabilities"] for one in outputs], axis=0)
        return {**super().vote(outputs), "probabilities": median}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        data, point = model.open_data(), self._operating_point(model)
        names = data.derived_params.get("class_names", ()) if self._class_names else ()
        evaluated = evaluation.evaluate(model, data.held_out, names, point)
        return evaluated._replace(advice=self._advice(evaluated))

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        path, point = require_path(path), self._operating_point(model)
        return predict_files(model, path, out, self._class_names, point)

    def before_export(self, model: TrainedModel) -> None:
        self._exported_point = self._operating_point(model)
        super().before_export(model)

    def _network(self, compute_format: str) -> UNet_v1:
        return UNet_v1(
            compute_format=compute_format,
            unet_variant=self.params["unet_variant"],
            activation_fn=self.params["activation_fn"],
            weight_init_method=self.params["weight_init_method"],
            n_classes=max(len(self._class_names), 1),
        )

    def _operating_point(self, model: TrainedModel) -> OperatingPoint:
        """What the user gives wins over what validation chooses, and that over 0.5 and no area."""
        values = {name: self.params[name] for name in OperatingPoint._fields}
        given = {name: value for name, value in values.items() if value is not None}
        share = self.params["validation_share"]

        def choose(data: TaskData) -> Params:
            if data.validation:
                return evaluation.choose_point(model, data.validation)._asdict()
            if share:
                warn("No defective image was kept for validation, so no threshold is chosen.")
            return {}

        is_open = share != 0 and len(given) < len(values)
        return OperatingPoint(**{**(model.calibrated(choose) if is_open else {}), **given})

    def _advice(self, evaluated: Evaluation) -> str:
        dice, passed = (evaluated.metrics[key] for key in ("dice_defective", "true_negative_rate"))
        faults = []
        if dice is not None and dice < _POOR_DICE:
            faults.append("finds the defects poorly")
        if passed is not None and passed < _POOR_RATE:
            faults.append("flags most clean images")
        is_resnet = self.params["unet_variant"] in resnet_unet.VARIANTS
        if not faults or is_resnet or not self.params["data"]:
            return ""
        return (
            f"This model {' and '.join(faults)}. Try --preset auto in a new --model-dir: it fits "
            "the recipe to your images, starts from a pretrained encoder, and chooses a threshold."
        )


def _check_together(params: Params) -> None:
    """What no `Setting` can say."""
    check_setting(params["mask_rule"])
    if params["shrink"] * 4 % 1:
        raise UsageError(f"shrink must be a multiple of 0.25; got {params['shrink']!r}.")
    if params["encoder"] != encoder.NONE and params["unet_variant"] != resnet_unet.PRETRAINED:
        raise UsageError(
            f"encoder must be none unless unet_variant is {resnet_unet.PRETRAINED}; got "
            f"{params['encoder']!r}."
        )


def _open(path: Optional[Path], skip_bad_records: bool, params: Params) -> SegmentationSet:
    if path is None:
        return generated_set(params["input_channels"], params["validation_share"])
    options = FolderOptions(
        params["input_channels"],
        params["held_out_share"],
        params["held_out_split"],
        params["missing_mask"] == "clean",
        skip_bad_records,
        params["mask_rule"],
        params["layout"],
        params["boxes"] == "fill",
        params["classes"],
        params.get("class_names", ()),
        params["validation_share"],
        Conventions.of(params),
        keeps_ignore=not Conventions.of(params).is_version_1,
    )
    return open_folder(path, options)
