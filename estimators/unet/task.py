"""`--model unet`: defect segmentation, as the shared loop sees it."""

import functools
from pathlib import Path
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators.task import Params, Predictor, Task, TaskData
from gradwire.estimators.unet.evaluation import UNetData
from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.estimators.unet.params import DEFAULT, REFERENCE, check_settings
from gradwire.estimators.unet.tiles import predict_image
from gradwire.models.normalization import NORMALIZATIONS
from gradwire.pipelines.io.image_files import quiet_decoders, read_image
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.folder import FolderOptions, open_folder
from gradwire.pipelines.segmentation.generated import generated_set
from gradwire.pipelines.segmentation.mask_rules import AUTO
from gradwire.pipelines.segmentation.predictions import plan_predictions, write_prediction


class UNetTask(Task):
    headline = ("dice_defective", "iou_defective")
    input_params = (
        *("input_channels", "held_out_share", "held_out_split", "missing_mask", "tile_size"),
        *("crop_size", "crops_per_image", "defect_crop_share", "augmentation", "mask_rule"),
    )

    def __init__(self, params: Params) -> None:
        check_settings(params)
        super().__init__(params)
        self._model = UNet_v1(
            compute_format=params["compute_format"],
            unet_variant=params["unet_variant"],
            activation_fn=params["activation_fn"],
            weight_init_method=params["weight_init_method"],
        )

    @classmethod
    def presets(cls) -> Dict[str, Params]:
        return {"default": dict(DEFAULT), "reference": dict(REFERENCE)}

    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on `seed`, so jobs can be compared."""
        params, channels = self.params, self.params["input_channels"]
        if path is None:
            images = generated_set(channels)
        else:
            options = FolderOptions(
                channels,
                params["held_out_share"],
                params["held_out_split"],
                params["missing_mask"] == "clean",
                skip_bad_records,
                params.get("mask_rule", AUTO),
            )
            images = open_folder(path, options)
        crops = CropOptions(
            params["crop_size"],
            params["crops_per_image"],
            params["defect_crop_share"],
            params["augmentation"],
        )
        return UNetData(images, CropSource(images.training, channels, crops), params["tile_size"])

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        return self._model(features, labels, mode, params)

    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        masks = tf.cast(batch["mask"], tf.float32) / 255
        return (self._normalize(batch["image"]), masks), batch["label"]

    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        shape = [None, None, None, self.params["input_channels"]]
        images = tf.placeholder(tf.uint8, shape, name="images")
        return images, self._normalize(images)

    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """A pixel's median is above a threshold if most members put it there."""
        return {key: np.median([one[key] for one in outputs], axis=0) for key in outputs[0]}

    def prediction_jobs(self, path: Path, out: Path) -> Sequence[Callable[[Predictor], None]]:
        return [
            functools.partial(self._predict_file, source, target)
            for source, target in plan_predictions(path, out)
        ]

    def _predict_file(self, source: Path, target: Path, predictor: Predictor) -> None:
        with quiet_decoders():
            image = read_image(source, self.params["input_channels"])
        write_prediction(target, predict_image(image, predictor, self.params["tile_size"]) > 0.5)

    def _normalize(self, images: tf.Tensor) -> tf.Tensor:
        return NORMALIZATIONS[self.params["input_normalization"]](tf.cast(images, tf.float32))
