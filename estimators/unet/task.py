"""`--model unet`: defect segmentation."""

from pathlib import Path
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators.image_inputs import require_path, served_as
from gradwire.estimators.params import Params
from gradwire.estimators.task import Evaluation, Outputs, Task, TaskData, TrainedModel
from gradwire.estimators.unet import evaluation
from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.estimators.unet.params import PARAMS, PRESETS
from gradwire.estimators.unet.tiles import predict_image
from gradwire.models.normalization import NORMALIZATIONS
from gradwire.pipelines.io.image_files import quiet_decoders, read_image
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.folder import FolderOptions, open_folder
from gradwire.pipelines.segmentation.generated import generated_set
from gradwire.pipelines.segmentation.mask_rules import check_setting
from gradwire.pipelines.segmentation.predictions import plan_predictions, write_prediction


class UNetTask(Task):
    PARAMS, PRESETS = PARAMS, PRESETS
    METRICS = {"dice_defective": "max", "iou_defective": "max"}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        check_setting(params["mask_rule"])
        self._model = UNet_v1(
            compute_format=params["compute_format"],
            unet_variant=params["unet_variant"],
            activation_fn=params["activation_fn"],
            weight_init_method=params["weight_init_method"],
        )

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on the seed, so jobs can be compared."""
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
                params["mask_rule"],
            )
            images = open_folder(path, options)
        crops = CropOptions(
            params["crop_size"],
            params["crops_per_image"],
            params["defect_crop_share"],
            params["augmentation"],
        )
        training = CropSource(images.training, channels, crops)
        return TaskData(
            training, images.held_out, images.description, images.fingerprint, images.skipped
        )

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        return self._model(features, labels, mode, params)

    def model_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        masks = tf.cast(batch["mask"], tf.float32) / 255
        return (self._normalize(batch["image"]), masks), batch["label"]

    def serving_input_receiver_fn(self) -> Any:
        shape = [None, None, None, self.params["input_channels"]]
        images = tf.placeholder(tf.uint8, shape, name="images")
        return served_as(images, self._normalize(images))

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """A pixel's median is above a threshold if most members put it there."""
        return {key: np.median([one[key] for one in outputs], axis=0) for key in outputs[0]}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        return evaluation.evaluate(model, model.open_data().held_out, self.params["tile_size"])

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        def write_mask(files: Tuple[Path, Path]) -> None:
            with quiet_decoders():
                image = read_image(files[0], self.params["input_channels"])
            write_prediction(files[1], predict_image(image, model, self.params["tile_size"]) > 0.5)

        return len(model.map(write_mask, plan_predictions(require_path(path), out)))

    def _normalize(self, images: tf.Tensor) -> tf.Tensor:
        return NORMALIZATIONS[self.params["input_normalization"]](tf.cast(images, tf.float32))
