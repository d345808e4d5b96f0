"""`predict`: a mask for each image, and a table of verdicts."""

from pathlib import Path
from typing import Sequence, Tuple

import numpy as np

from gradwire.collectives.group import Group
from gradwire.estimators.unet import pictures
from gradwire.estimators.unet.operating_point import OperatingPoint
from gradwire.estimators.unet.tiles import Prediction, Tiler
from gradwire.gathering.shards import unshard
from gradwire.pipelines.io.conventions import Conventions
from gradwire.pipelines.io.image_files import quiet_decoders
from gradwire.pipelines.segmentation import predictions
from gradwire.pipelines.segmentation.classes import palette
from gradwire.training import prediction_table
from gradwire.training.task import TrainedModel

_COLUMNS = ("file", "verdict", "flagged_pixels", "highest_probability", "classes", "mask")


def predict_files(
    model: TrainedModel, path: Path, out: Path, names: Sequence[str], point: OperatingPoint
) -> int:
    plan, tiler = predictions.plan_predictions(path, out), Tiler(model, model.params)
    prediction_table.require_replaceable(out, _COLUMNS)
    root, has_classes = path if path.is_dir() else path.parent, len(names) > 1
    files = [file.relative_to(root) for file, _ in plan]
    wanted = [name for name in predictions.EXTRAS if model.options.get(name)]
    extras = predictions.plan_extras(files, out, wanted)

    def read(index: int) -> Tuple[int, np.ndarray]:
        file, channels = plan[index][0], model.params["input_channels"]
        with quiet_decoders():
            return index, Conventions.of(model.params).read(file, None, channels)

    def write(index: int, image: np.ndarray, predicted: Prediction) -> prediction_table.Row:
        target, (probabilities, classes) = plan[index][1], predicted
        numbers = classes * point.flagged(probabilities)
        mask = numbers if has_classes else numbers * np.uint8(255)
        predictions.write_png(target, mask, palette() if has_classes else None)
        for name, extra in extras[index].items():
            if name == predictions.OVERLAYS:
                predictions.write_png(extra, pictures.marked(image, numbers, has_classes))
            else:
                predictions.write_png(extra, pictures.probability_map(probabilities))
        areas = np.bincount(numbers[numbers > 0], minlength=len(names) + 1)
        found = [names[at - 1] for at in np.argsort(-areas, kind="stable") if names and areas[at]]
        return [
            files[index].as_posix(),
            "defective" if areas.any() else "clean",
            int(areas.sum()),
            round(float(probabilities.max()), 4),
            "; ".join(found),
            target.relative_to(out).as_posix(),
        ]

    def predict_alone(index: int) -> prediction_table.Row:
        image = read(index)[1]
        return write(index, image, tiler.predict(image))

    if len(plan) >= Group.of_compute_ranks().size:
        rows = model.map(predict_alone, range(len(plan)))
    else:  # Some ranks would be idle.
        mine = []
        for turn, (index, image) in enumerate(model.map(read, range(len(plan)))):
            predicted = tiler.predict(image, is_shared=True)
            if turn == Group.of_compute_ranks().rank:
                mine.append(write(index, image, predicted))
        rows = unshard(mine)
    if model.is_first and rows:
        prediction_table.write(out, _COLUMNS, rows)
    return len(rows)
