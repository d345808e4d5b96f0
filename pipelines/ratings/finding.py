"""Finds the table of ratings in a folder."""

from pathlib import Path

from gradwire.errors import DataError

_MOVIELENS_NAMES = ("ratings.csv", "ratings.dat", "u.data")
_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data", ".tab")


def find_table(path: Path) -> Path:
    """MovieLens's file, in the folder or one below it; failing that, the only table there."""
    if not path.is_dir():
        return path
    tables = [
        file
        for file in sorted([*path.glob("*"), *path.glob("*/*")])
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not file.name.lower().startswith(("readme", "license", "~$"))
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    levels = [[file for file in tables if (file.parent == path) == top] for top in (True, False)]
    named = [[file for file in files if file.name.lower() in _MOVIELENS_NAMES] for files in levels]
    found = next(filter(None, [*named, *levels]), None)
    if found is None:
        raise DataError(f"{path}: has no {', '.join(_MOVIELENS_NAMES)} or other table of ratings.")
    if len(found) > 1:
        names = ", ".join(str(file.relative_to(path)) for file in found[:5])
        raise DataError(f"{path}: has {len(found)} tables ({names}). Name one with --data.")
    return found[0]
