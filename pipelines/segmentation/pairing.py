"""Pairs images with masks by the names of their files and folders.

Words that only say which of the two a file is are removed from its path. What remains is the same
for `images/7.jpg` and `masks/7.png`, or for `img_7.png` and `7_mask.png`.
"""

import collections
import functools
import re
import unicodedata
from pathlib import Path
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from gradwire.errors import DataError
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import (
    IMAGE_SUFFIXES,
    JPEG_SUFFIXES,
    image_names,
    quiet_decoders,
    visible_entries,
)
from gradwire.pipelines.segmentation.masks import flat_share, is_drawing
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles

_MOST_FOLDERS, _FILES_PER_FOLDER = 64, 64
_LEAST_MASK_SHARE = 0.1

_MASK_WORDS = {
    "mask", "masks", "label", "labels", "lbl", "gt", "groundtruth", "seg", "segmentation",
    "segmentations", "segmentationclass", "annotation", "annotations", "annot", "ann",
}  # fmt: skip
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_ROLE_WORDS = _MASK_WORDS | _IMAGE_WORDS
SPLIT_WORDS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_CLEAN_WORDS = {
    "clean", "good", "ok", "normal", "free", "defectfree", "nodefect", "nodefects", "no", "non",
    "negative", "negatives", "neg", "background", "backgrounds", "healthy", "pass",
}  # fmt: skip
_NO_CLEAN_PHOTOGRAPH = re.compile(
    r"overla(y|id)|visuali[sz]|preview|thumb|predict|(un|no[nt]_)(label+ed|annotated)"
)

_Key = Tuple[Tuple[str, ...], Tuple[str, ...]]


class _Name(NamedTuple):
    key: _Key
    mask_words: int
    split: Optional[str]


class _Namesakes(NamedTuple):
    """Files with one key. `masks` are those whose paths have more mask words than `images`."""

    images: List[Path]
    masks: List[Path]
    name: _Name


def split_named(folder: str) -> Optional[str]:
    """The split that a folder's name stands for, as `Train`, `val2017` or `test_images` do."""
    words = [word.rstrip("0123456789") for word in _words(folder) if word not in _ROLE_WORDS]
    words = [word for word in words if word not in ("", "set", "data", "dir", "split")]
    return SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def innermost_split(relative: Path) -> Optional[str]:
    """That of the innermost folder above a file that is named as one."""
    return next(filter(None, map(split_named, reversed(relative.parent.parts))), None)


def is_called_clean(folder: str) -> bool:
    return not _CLEAN_WORDS.isdisjoint(_words(folder))


def paired_layout(
    root: Path, files: Sequence[Path], missing_mask_is_clean: bool, bad: BadRecords
) -> FolderLayout:
    """Pairs all the image files under `root`."""
    files, extras = _without_voc_extras(root, files)
    groups = _group(root, files)
    if all(len(group.images) + len(group.masks) == 1 for group in groups):
        raise DataError(
            f"{root}: found {len(files)} image file(s), but no image with a mask of the same name. "
            "Keep masks beside their images (7.jpg with 7.png or 7_mask.png), or give the folder "
            "that holds both images/ and masks/."
        )
    doubts = _doubts(groups)
    records = []
    for group in groups:
        with bad.reporting():
            image, mask = _resolve(group, missing_mask_is_clean, doubts)
            records.append(ImageFiles(image, mask, group.name.split))
    beside = all(record.image.parent == record.mask.parent for record in records if record.mask)
    name = "images beside their masks" if beside else "image and mask folders"
    return FolderLayout(name, records, [f"not used: {', '.join(extras)}"] if extras else [])


def without_masks(root: Path, files: Sequence[Path]) -> List[Path]:
    """The files that are not the mask of another one, in their given order."""
    files, _ = _without_voc_extras(root, files)
    masks = set()
    for group in _group(root, files):
        masks.update(group.masks)
        if len(group.images) == 2:
            try:
                candidate = _likelier_mask(*group.images)
                if flat_share(candidate) >= 0.5:
                    masks.add(candidate)
            except DataError:
                continue  # Both stay, and whoever reads them reports the cause.
    return [path for path in files if path not in masks]


def _without_voc_extras(root: Path, files: Sequence[Path]) -> Tuple[List[Path], List[str]]:
    """Leaves out, and names, the folders of instance masks and overlays beside VOC's masks."""
    folders = {one for path in files for one in path.relative_to(root).parents}
    classes = {one for one in folders if one.name.casefold() == "segmentationclass"}
    homes = {one.parent for one in classes}
    extras = {
        one
        for one in folders - classes
        if one.parent in homes and re.search("^segmentation.|visuali[sz]ation", one.name.casefold())
    }
    kept = [path for path in files if extras.isdisjoint(path.relative_to(root).parents)]
    return kept, sorted(f"{one}/" for one in extras)


def _doubts(groups: Sequence[_Namesakes]) -> Callable[[Path], Optional[str]]:
    """Says why a file without a mask may be no clean photograph, if there is a reason."""
    paired = [group for group in groups if len(group.images) + len(group.masks) > 1]
    alone = [group for group in groups if len(group.images) + len(group.masks) == 1]
    labelled_folders = {group.name.key[0] for group in paired}
    labelled_splits = {group.name.split for group in paired}
    by_key = {group.name.key: group.images[0] for group in groups}
    by_stem = {group.name.key[1]: group.images[0] for group in paired}
    stray_masks = {
        part: group.images[0]
        for group in alone
        if group.name.mask_words
        for part, _ in _parts(group.name.key[1])
        if part
    }
    labelled_words = {word for group in paired for words in group.name.key for word in words}
    branches = {folder[:end] for folder in labelled_folders for end in range(len(folder) + 1)}

    def branch(group: _Namesakes) -> Tuple[str, ...]:
        """The highest folder above the file that has no masks at all, or ()."""
        folder = group.name.key[0]
        above = (folder[:end] for end in range(len(folder) + 1))
        return next((one for one in above if one not in branches), ())

    def doubt(group: _Namesakes) -> Optional[str]:
        name, (folder, stem) = group.images[0].name, group.name.key
        is_clean_by_name = not _CLEAN_WORDS.isdisjoint(folder + stem[:1])
        # 7_overlay is made from 7, whereas 7_2 and ok_7 are other photographs.
        shorter = [
            part
            for part, rest in _parts(stem)
            if not all(word.isdigit() or (word == stem[0] and is_clean_by_name) for word in rest)
        ]
        sources = [by_key.get((folder, part)) for part in shorter]
        if folder not in labelled_folders and not is_clean_by_name:
            sources += [by_stem.get(part) for part in (stem, *shorter) if part]
        source = next(filter(None, sources), None)
        if source:
            return f"{name} is named after {source}, as an overlay or a second mask would be"
        own_words = "_".join(word for word in folder + stem if word not in labelled_words)
        if _NO_CLEAN_PHOTOGRAPH.search(own_words):
            return f"the path of {name} calls it unlabelled, or made from another image"
        if is_clean_by_name:
            return None
        if stem in stray_masks:
            return f"{stray_masks[stem]} may be meant as the mask of {name}"
        if group.name.split and group.name.split not in labelled_splits:
            return f"no {group.name.split} image has a mask, so they may be unlabelled"
        return None

    own = {group.images[0]: doubt(group) for group in alone}
    homes = {group.images[0]: branch(group) for group in alone}
    shared = {homes[path]: reason for path, reason in own.items() if reason and homes[path]}

    @functools.lru_cache(maxsize=None)
    def are_all_drawings() -> bool:
        return any(group.masks and is_drawing(group.images[0]) for group in paired[:1])

    def reason(path: Path) -> Optional[str]:
        named = own[path] or shared.get(homes[path])
        if not named and is_drawing(path) and not are_all_drawings():
            return "it has a few flat colours, like a mask"
        return named

    return reason


def _parts(words: Tuple[str, ...]) -> Iterator[Tuple[Tuple[str, ...], Tuple[str, ...]]]:
    """Each run of words, the empty one too, with the words that it leaves."""
    for start in range(len(words) + 1):
        for end in range(start, len(words) + 1):
            yield words[start:end], words[:start] + words[end:]


def _resolve(
    group: _Namesakes, missing_mask_is_clean: bool, doubts: Callable[[Path], Optional[str]]
) -> Tuple[Path, Optional[Path]]:
    files = group.images + group.masks
    if len(files) > 2:
        raise DataError(
            f"{files[0]}: cannot tell which one image and one mask belong together among this and "
            f"{', '.join(map(str, files[1:]))}. Remove or rename the extra files."
        )
    if group.masks:
        return group.images[0], group.masks[0]
    if len(files) == 2:
        if files[0].parent != files[1].parent or files[0].stem != files[1].stem:
            raise DataError(f"{files[0]} and {files[1]}: neither is named as the other's mask.")
        mask = _likelier_mask(*files)
        return files[1] if mask == files[0] else files[0], mask
    if group.name.mask_words:
        raise DataError(f"{files[0]}: is named like a mask, but no image has its name.")
    doubt = doubts(files[0])
    if doubt:
        raise DataError(
            f"{files[0]}: has no mask, and may not be a clean photograph: {doubt}. Move such files "
            "out of the data. If they are photographs without a defect, give each a black mask."
        )
    if not missing_mask_is_clean:
        raise DataError(
            f"{files[0]}: has no mask. If every image without one was inspected and is free of "
            "defects, add --set missing_mask=clean."
        )
    return files[0], None


def _likelier_mask(first: Path, second: Path) -> Path:
    """Of two files whose names give no hint: the one that is no JPEG, else the flatter one."""
    lossless = [path for path in (first, second) if path.suffix.lower() not in JPEG_SUFFIXES]
    return lossless[0] if len(lossless) == 1 else max(first, second, key=flat_share)


def _group(root: Path, files: Sequence[Path]) -> List[_Namesakes]:
    names = {path: _parse(path.relative_to(root)) for path in files}
    by_key: Dict[_Key, List[Path]] = collections.defaultdict(list)
    for path, name in names.items():
        by_key[name.key].append(path)
    groups = []
    for paths in by_key.values():
        plainest = min((names[path] for path in paths), key=lambda name: name.mask_words)
        masks = [path for path in paths if names[path].mask_words > plainest.mask_words]
        groups.append(_Namesakes([path for path in paths if path not in masks], masks, plainest))
    return groups


def _parse(relative: Path) -> _Name:
    folder_words = [word for folder in relative.parent.parts for word in _words(folder)]
    stem_words = _words(relative.name)
    suffixes = {suffix[1:] for suffix in IMAGE_SUFFIXES}
    if len(stem_words) > 1:  # Some tools name the mask of 7.jpg 7.jpg.png or 7.jpg_mask.png.
        stem_words[1:] = [word for word in stem_words[1:] if word not in suffixes]
    folders, stem = (
        tuple(word for word in words if word not in _ROLE_WORDS)
        for words in (folder_words, stem_words)
    )
    mask_words = sum(word in _MASK_WORDS for word in folder_words + stem_words)
    return _Name((folders, stem), mask_words, innermost_split(relative))


def _words(name: str) -> List[str]:
    name = unicodedata.normalize("NFC", name).casefold()
    name = re.sub(r"ground[-_ ]truth", "groundtruth", name)
    name = re.sub(r"(?<![a-z])(mask|label|image|img)(?=[0-9])", r"\1_", name)
    name = re.sub(r"(?<=[0-9])(mask|label|gt)(?![a-z])", r"_\1", name)
    return [word for word in re.split(r"[-_. ]+", name) if word]


def has_masks(root: Path) -> bool:
    """Tells images with masks from images in class folders, by a look at some of the files."""
    images: List[Path] = []
    waiting = [root]
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        folder = waiting.pop()
        entries = visible_entries(folder)
        files = [entry for entry in entries if not entry.is_dir()]
        # DAGM has too few masks for a sample to show them.
        if folder.name.lower() == "label" and any("_label." in one.name.lower() for one in files):
            return True
        images += [folder / name for name in image_names(files)[:_FILES_PER_FOLDER]]
        waiting += [Path(entry.path) for entry in reversed(entries) if entry.is_dir()]
    with quiet_decoders():
        return are_partly_masks(root, images)


def are_partly_masks(root: Path, images: Sequence[Path]) -> bool:
    return len(images) - len(without_masks(root, images)) > _LEAST_MASK_SHARE * len(images)
