"""Pascal VOC, as CVAT and LabelMe export it too: JPEGImages, SegmentationClass and lists."""

from pathlib import Path
from typing import Dict, Iterator, List, Optional, Set

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import Layout, Record
from gradwire.text import read_text

_IMAGES, _MASKS = "jpegimages", "segmentationclass"


def voc_homes(folder: Folder) -> List[Path]:
    """The folders that hold both."""
    above = {parent for image in folder.images for parent in image.parents}
    images, masks = (
        {one.parent for one in above if folded(one.name) == name} for name in (_IMAGES, _MASKS)
    )
    return sorted(home for home in images & masks if folder.root in (home, *home.parents))


def voc_layout(folder: Folder) -> Layout:
    records = [record for home in voc_homes(folder) for record in _records(folder, home)]
    used = [path for record in records for path in (record.image, record.mask) if path]
    return Layout("VOC", records, folder.unused(used))


def _records(folder: Folder, home: Path) -> Iterator[Record]:
    images, masks = _by_name(folder, home, _IMAGES), _by_name(folder, home, _MASKS)
    # Some tools call the mask of 7.jpg 7.jpg.png.
    longer = {name + folded(path.suffix): name for name, path in images.items()}
    masks = {name if name in images else longer.get(name, name): masks[name] for name in masks}
    lists = _lists(folder, home, images, masks)
    for name in [name for name in masks if name not in images]:
        folder.bad.report(f"{masks[name]}: no image in JPEGImages has its name.")
    for name, image in images.items():
        splits = lists.get(name, set()) - {None}
        if len(splits) > 1:
            raise DataError(f"{image}: is listed for {' and for '.join(sorted(map(str, splits)))}.")
        split = splits.pop() if splits else folder.split_of(image)
        if name in masks:
            yield Record(image, masks[name], split)
        elif name in lists or not lists:  # Most of VOC's images are for its other tasks.
            clean = folder.without_annotation([image], "mask in SegmentationClass")
            yield from (record._replace(split=split) for record in clean)


def _by_name(folder: Folder, home: Path, part: str) -> Dict[str, Path]:
    found: Dict[str, Path] = {}
    for path in folder.images:
        first, *rest = path.relative_to(home).parts if home in path.parents else [""]
        if folded(first) == part and rest:
            name = folded(Path(*rest).with_suffix(""))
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
        lines = enumerate(read_text(path).content.replace("\\", "/").split("\n"), 1)
        names = {number: folded(line.strip().strip('"')) for number, line in lines if line.strip()}
        names = {
            number: name if name in images else name.rpartition(".")[0] or name
            for number, name in names.items()
        }
        if masks.keys().isdisjoint(names.values()) and split_named(path.stem) == "test":
            continue  # Its masks are not published.
        for number, name in names.items():
            if name in images:
                found.setdefault(name, set()).add(split_named(path.stem))
            else:
                folder.bad.report(f"{path}, line {number}: JPEGImages has no {name}.")
    return found
