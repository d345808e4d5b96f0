"""Where the entries of a YOLO data set's YAML file lead."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any, Dict, Iterator, Optional, Set, Tuple

from gradwire.errors import DataError
from gradwire.lazy import import_needed
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.text import MIB, read_lines, read_text

Settings = Dict[str, Any]


def read_settings(file: Path) -> Settings:
    """Without the keys that are left empty."""
    yaml = import_needed("yaml", "Reading a YOLO data set", "PyYAML")
    try:
        # Its only types are text, lists and maps, so that a class may be called `no`.
        document = yaml.load(read_text(file, MIB).content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}, line {mark.line + 1}" if mark else file
        cause = getattr(error, "problem", None) or "cannot be read"
        raise DataError(f"{place}: is not valid YAML: {cause}.") from None
    pairs = document.items() if isinstance(document, dict) else ()
    return {key: value for key, value in pairs if value not in ("", "null", "~")}


def folders_outside(file: Path) -> Iterator[Path]:
    """Those with images and labels that the file names, and that its own folder does not hold."""
    settings = read_settings(file)
    for _, entry in _entries(file, settings):
        place = _resolved(file, settings, entry)
        if place.exists() and file.parent not in (place, *place.parents):
            above, images, _ = f"{place}/".rpartition("/images/")
            yield Path(above) if images else place if place.is_dir() else place.parent


def splits_of(folder: Folder, file: Path, settings: Settings) -> Dict[Path, Optional[str]]:
    listed: Dict[Path, Set[str]] = {}
    for key, entry in _entries(file, settings):
        place, split = _place_of(folder, file, settings, entry), split_named(key)
        images = (folder.under.get(place) or [*_listed(folder, place, split)]) if place else []
        if not images and split == "train":
            named = _resolved(file, settings, entry)
            raise DataError(f"{file}: `{key}` names {named}, but {folder.root} has no such images.")
        for image in images:
            listed.setdefault(image, set()).add(str(split))
    # Small sets validate on their training images, which is no split.
    return {
        image: None if "train" in each and len(each) > 1 else max(each)
        for image, each in listed.items()
    }


def _entries(file: Path, settings: Settings) -> Iterator[Tuple[str, str]]:
    for key in filter(split_named, settings):
        for entry in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if not isinstance(entry, str):
                raise DataError(f"{file}: `{key}` must name folders or lists of images.")
            yield key, entry


def _resolved(file: Path, settings: Settings, entry: str) -> Path:
    """As in Ultralytics: under `path`, and without a first ../ that leads nowhere."""
    home = file.parent / str(settings.get("path", ""))
    place = Path(os.path.normpath(home / entry))
    if entry.startswith("../") and not place.exists():
        return Path(os.path.normpath(home / entry[3:]))
    return place


def _place_of(folder: Folder, file: Path, settings: Settings, entry: str) -> Optional[Path]:
    """A folder or a list. Its first folders may be another machine's, so its longest end counts.

    Of several places with that end, the highest is the data, and others are such as runs/train.
    """
    places = folder.with_suffix(".txt") if folded(entry).endswith(".txt") else list(folder.under)
    if folder.is_version_1:
        places, named = [one for one in places if one != folder.root], PureWindowsPath(entry)
    elif _resolved(file, settings, entry) in places:
        return _resolved(file, settings, entry)
    else:
        named = PureWindowsPath(str(settings.get("path", "")), entry)
    parts = [folded(part) for part in named.parts if part != ".."]
    for start in range(len(parts)):
        end = parts[start:]
        # `images` alone would be every split's.
        if start and end == ["images"] and any(map(split_named, parts)):
            break
        matching = [one for one in places if folded(one).endswith("/".join(["", *end]))]
        is_common = all(part == "images" or split_named(Path(part).stem) for part in end)
        if start and is_common and not folder.is_version_1:  # Further down it is another set's.
            homes = (file.parent, folder.root)
            matching = [one for one in matching if one.parents[len(end) - 1] in homes]
        best = sorted(matching, key=lambda one: (len(one.parts), one))[:2]
        if best[1:] and len(best[0].parts) == len(best[1].parts) and not folder.is_version_1:
            raise DataError(f"{file}: {entry} may be {best[0]} or {best[1]}. Say which in `path`.")
        if best:
            return best[0]
    return None if PureWindowsPath(entry).parts else folder.root


def _listed(folder: Folder, text: Path, split: Optional[str]) -> Iterator[Path]:
    for place, line in read_lines(text).items():
        with folder.bad.reporting():
            image = folder.find_image(place, line.strip(), text, split)
            if image is None:
                raise DataError(f"{place}: {line.strip()} is not under {folder.root}.")
            yield image
