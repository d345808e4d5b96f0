"""Writes small generated images and data sets for tests."""

import numpy as np
from PIL import Image


def texture(number, shape=(24, 32)):
    return np.random.RandomState(number).randint(40, 200, shape).astype(np.uint8)


def spot(number, shape=(24, 32)):
    """A mask of 0 and 255 whose defect's place depends on `number`."""
    mask = np.zeros(shape, np.uint8)
    top, left = number % max(shape[0] - 4, 1), 3 * number % max(shape[1] - 6, 1)
    mask[top : top + 4, left : left + 6] = 255
    return mask


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8), "P")
    image.putpalette(np.ravel(colours).tolist())
    return image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def write_pairs(root, image_name, mask_name, numbers=range(10)):
    """The names hold `{}` for the number. Every third image is clean."""
    for number in numbers:
        save(root / image_name.format(number), texture(number))
        save(root / mask_name.format(number), spot(number) * (number % 3 != 0))


def write_dagm(folder, preprocessed=False, first=0):
    """One class: six training and four test images, of which the odd ones are defective."""
    for split, numbers in (
        ("Train", range(first, first + 6)),
        ("Test", range(first + 6, first + 10)),
    ):
        raw, table = ["1"], ["image_filepath,lbl_image_filepath,is_defective"]
        for number in numbers:
            image, mask = f"{number:04}.PNG", f"{number:04}_label.PNG"
            save(folder / split / image, texture(number))
            if number % 2:
                save(folder / split / "Label" / mask, spot(number))
            raw.append(f"{number:04}\t{number % 2}\t{image}\t0\t" + (mask if number % 2 else "0\t"))
            table.append(f"{image},{mask},1" if number % 2 else f"{image},,0")
        if preprocessed:
            (folder / f"{split.lower()}_list.csv").write_text("\n".join(table) + "\n")
        else:
            (folder / split / "Label" / "Labels.txt").write_text("\n".join(raw) + "\n")
