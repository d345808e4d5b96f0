"""Pascal VOC, as CVAT and LabelMe export it too: JPEGImages, SegmentationClass and lists."""

from pathlib import Path
from typing import Dict, Iterator, Optional, Set, Tuple

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles
from gradwire.text import read_lines

_IMAGES = "jpegimages"
# The first that has images is read. Older LabelMe fills SegmentationClass with NumPy's files.
_MASKS = ("segmentationclass", "segmentationclasspng", "segmentationclassaug")


def voc_homes(folder: Folder) -> Dict[Path, Tuple[Path, Path]]:
    """The folders that hold both, each with its folder of images and that of masks."""
    named = {(one.parent, folded(one.name)): one for one in folder.under if one != folder.root}
    return {
        home: (named[home, _IMAGES], named[home, masks])
        for home in sorted(home for home, name in named if name == _IMAGES)
        for masks in reversed(_MASKS)
        if (home, masks) in named
    }


def voc_layout(folder: Folder) -> FolderLayout:
    records = [one for parts in voc_homes(folder).values() for one in _records(folder, *parts)]
    used = [path for record in records for path in (record.image, record.mask) if path]
    return FolderLayout("VOC", records, folder.unused(used))


def _records(folder: Folder, of_images: Path, of_masks: Path) -> Iterator[ImageFiles]:
    images, masks = _by_name(folder, of_images), _by_name(folder, of_masks)
    # Some tools call the mask of 7.jpg 7.jpg.png.
    longer = {name + folded(path.suffix): name for name, path in images.items()}
    masks = {name if name in images else longer.get(name, name): masks[name] for name in masks}
    lists = _lists(folder, of_images.parent, images, masks)
    for name in [name for name in masks if name not in images]:
        folder.bad.report(f"{masks[name]}: no image in JPEGImages has its name.")
    for name, image in images.items():
        splits = lists.get(name, set()) - {None}
        if len(splits) > 1:
            raise DataError(f"{image}: is listed for {' and for '.join(sorted(map(str, splits)))}.")
        split = splits.pop() if splits else folder.split_of(image)
        if name in masks:
            yield ImageFiles(image, masks[name], split)
        elif name in lists or not lists:  # Most of VOC's images are for its other tasks.
            clean = folder.without_annotation([image], f"mask in {of_masks.name}")
            yield from (record._replace(split=split) for record in clean)


def _by_name(folder: Folder, part: Path) -> Dict[str, Path]:
    found: Dict[str, Path] = {}
    for path in folder.under[part]:
        name = folded(path.relative_to(part).with_suffix(""))
        if found.setdefault(name, path) != path:
            raise DataError(f"{found[name]} and {path}: have the same name. Keep one.")
    return found


def _lists(
    folder: Folder, home: Path, images: Dict[str, Path], masks: Dict[str, Path]
) -> Dict[str, Set[Optional[str]]]:
    """Each listed image's splits. `trainval` and `default` name none."""
    found: Dict[str, Set[Optional[str]]] = {}
    for path in folder.with_suffix(".txt"):
        if folded(path.parent) != folded(home / "ImageSets" / "Segmentation"):
            continue
        names = {}
        for place, line in read_lines(path).items():
            name = folded(line.replace("\\", "/").strip().strip('"'))
            names[place] = name if name in images else name.rpartition(".")[0] or name
        if masks.keys().isdisjoint(names.values()) and split_named(path.stem) == "test":
            continue  # Its masks are not published.
        for place, name in names.items():
            if name in images:
                found.setdefault(name, set()).add(split_named(path.stem))
            else:
                folder.bad.report(f"{place}: JPEGImages has no {name}.")
    return found
