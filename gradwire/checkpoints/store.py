"""The files of a checkpoint. Nothing here talks to other ranks.

    model.ckpt-<step>.index, .data-*     TensorFlow's checkpoint of the variables, from rank 0
    model.ckpt-<step>.rank-<r>.npz       rank r's own state: `names`, and arr_0, arr_1, ...
    model.ckpt-<step>.rank-<r>.input.*   rank r's tf.data iterators, if any are saveable
    model.ckpt-<step>.ranks.json         the manifest: format version, step, each part's SHA-256

The manifest is written last, so a checkpoint without one was never finished.
"""

import contextlib
import hashlib
import io
import re
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np
from google.protobuf import text_format  # type: ignore[import, unused-ignore]

from gradwire.compat import CheckpointState
from gradwire.errors import DataError
from gradwire.files import (
    MalformedFile,
    atomic_write,
    file_sha256,
    paths_matching,
    read_stored,
    write_stored,
    write_text,
)

# 2 lets a part hold variables, and 3 adds the fields after `parts`. Both earlier ones are read as
# they are.
FORMAT_VERSION = 3
_FIELDS = ("step", "parts", "renamed", "hosts", "has_mean", "gathered", "timed", "job", "time")

_KEPT_BY_THE_CLOCK = 2

DAMAGED_FOLDER = "damaged"

_FILE = re.compile(r"model\.ckpt-([0-9]+)[._].+")


class DamagedCheckpoint(DataError):
    """A file of a checkpoint is missing, or is not what was written. An I/O error is neither."""


class Manifest(NamedTuple):
    step: int
    part_digests: List[str]
    """One for each rank that wrote the checkpoint."""
    is_renamed: bool = False
    """Whether the model's own saver has given variables other names than theirs."""
    hosts: Sequence[Optional[str]] = ()
    """That of each rank."""
    has_mean: bool = True
    """False if the variables are one rank's own where they should be the ranks' mean."""
    is_gathered: bool = True
    """Whether all parts lie beside the manifest. Otherwise each has stayed on its host."""
    is_timed: bool = False
    """Whether it was due by the clock."""
    job: Optional[str] = None
    """A random name that all checkpoints of one job share."""
    time: float = 0
    """When it was taken, by rank 0, in seconds since 1970."""


def step_of(prefix: str) -> int:
    """The step in a checkpoint's name, or -1."""
    suffix = prefix.rsplit("-", 1)[-1]
    return int(suffix) if suffix.isdecimal() else -1


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def prefix(self, step: int) -> str:
        return str(self.directory / f"model.ckpt-{step}")

    def input_prefix(self, step: int, rank: int) -> str:
        return f"{self.prefix(step)}.rank-{rank}.input"

    def steps(self) -> List[int]:
        """The steps that have a manifest, newest first."""
        found = {step for path, step in self._files().items() if path == self._manifest_path(step)}
        return sorted(found, reverse=True)

    def plain_checkpoint(self) -> Optional[str]:
        """The latest checkpoint, if something other than gradwire's hook wrote it."""
        prefix = self._listed_as_latest()
        if prefix is None or Path(f"{prefix}.ranks.json").exists():
            return None
        # One of ours that has lost its manifest is of use only when there is no other.
        return None if step_of(prefix) in self.unfinished_steps() and self.steps() else prefix

    def unfinished_steps(self) -> List[int]:
        """Those that have a rank's files, and no manifest."""
        files = self._files().items()
        begun = {step for path, step in files if ".rank-" in path.name and path.is_file()}
        return sorted(begun - set(self.steps()))

    def foreign_steps(self) -> List[int]:
        """Those that have TensorFlow's index, and none of gradwire's files."""
        indexed = {step for path, step in self._files().items() if path.suffix == ".index"}
        return sorted(indexed - {*self.steps(), *self.unfinished_steps()})

    def files_of(self, step: int, rank: int) -> List[Path]:
        """Those of one rank's own state."""
        start = f"{self.prefix(step)}.rank-{rank}."
        return [path for path in self._files() if str(path).startswith(start)]

    def model_files(self, step: int) -> List[Path]:
        """Those that hold a step's variables, or say that they are whole."""
        of_step = [path for path, at in self._files().items() if at == step]
        return [path for path in of_step if ".rank-" not in path.name]

    def write_part(self, step: int, rank: int, values: Dict[str, np.ndarray]) -> str:
        """Returns the digest for the manifest."""
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self._part_path(step, rank)
        # In memory first: an archive whose disk fills up raises again when it is collected.
        archive = io.BytesIO()
        np.savez(archive, *values.values(), names=np.array(list(values), dtype=str))
        with atomic_write(path) as handle:
            handle.write(archive.getbuffer())
        return hashlib.sha256(archive.getbuffer()).hexdigest()

    def has_part(self, manifest: Manifest, rank: int) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return file_sha256(self._part_path(manifest.step, rank)) == manifest.part_digests[rank]
        return False

    def read_part(self, manifest: Manifest, rank: int) -> Dict[str, np.ndarray]:
        path = self._part_path(manifest.step, rank)
        if not self.has_part(manifest, rank):
            fault = "is not the file that was written" if path.exists() else "is missing"
            raise DamagedCheckpoint(f"{path} {fault}")
        with np.load(str(path), allow_pickle=False) as part:
            return {str(name): part[f"arr_{i}"] for i, name in enumerate(part["names"])}

    def read_manifest(self, step: int) -> Manifest:
        path = self._manifest_path(step)
        try:
            fields = read_stored(path, FORMAT_VERSION) or {}
        except MalformedFile as error:
            raise DamagedCheckpoint(str(error).rstrip(".")) from None
        digests = fields.get("parts")
        if not isinstance(digests, list) or not digests:
            raise DamagedCheckpoint(f"{path} lists no parts")
        hosts = fields.get("hosts") or ()
        is_gathered = bool(fields.get("gathered", not hosts))
        if not is_gathered and not (isinstance(hosts, list) and len(hosts) == len(digests)):
            raise DamagedCheckpoint(f"{path} lists other hosts than parts")
        stored = {own: fields[key] for own, key in zip(Manifest._fields, _FIELDS) if key in fields}
        return Manifest(**{**stored, "step": step, "hosts": hosts, "is_gathered": is_gathered})

    def write_manifest(self, manifest: Manifest) -> None:
        write_stored(
            self._manifest_path(manifest.step), FORMAT_VERSION, dict(zip(_FIELDS, manifest))
        )

    def describe(self, step: int) -> Manifest:
        """Its manifest, or the defaults if that cannot be read."""
        with contextlib.suppress(DamagedCheckpoint):
            return self.read_manifest(step)
        return Manifest(step, [])

    def job(self) -> Optional[str]:
        """The name in the newest manifest that has one."""
        return next(filter(None, (self.describe(step).job for step in self.steps())), None)

    def require_known_version(self) -> None:
        """Of the newest checkpoint."""
        steps = self.steps()
        if steps:
            with contextlib.suppress(DamagedCheckpoint):
                self.read_manifest(steps[0])

    def publish(self, manifest: Manifest, keep: int, spared: Optional[int] = None) -> List[int]:
        """Makes a checkpoint count. Returns the earlier steps whose files are no longer kept.

        The newest `keep` are kept, the step `spared`, and any by the clock among the newest two.
        """
        self.write_manifest(manifest)
        steps = [step for step in self.steps() if step <= manifest.step]
        timed = [step for step in steps if self.describe(step).is_timed]
        latest = steps[: _KEPT_BY_THE_CLOCK if manifest.is_timed else 1]
        kept = [*latest, *[step for step in steps if step not in timed][:keep], spared]
        self.list_for_tensorflow([step for step in steps if step in kept])
        unfinished = [step for step in self.unfinished_steps() if step < manifest.step]
        return [step for step in steps if step not in kept] + unfinished

    def remove(self, steps: List[int]) -> None:
        with contextlib.suppress(OSError):
            for path in reversed(self.manifests_last(steps)):
                with contextlib.suppress(OSError):
                    path.unlink()

    def keep_only(self, steps: List[int]) -> None:
        self.remove(list(set(self._files().values()).difference(steps)))

    def fall_back_to(self, step: int) -> None:
        """Sets the later checkpoints aside, so that no reader takes one for the job's newest."""
        steps = self.steps()
        self.list_for_tensorflow([each for each in steps if each <= step])
        for path in reversed(self.manifests_last([each for each in steps if each > step])):
            (self.directory / DAMAGED_FOLDER).mkdir(exist_ok=True)
            path.replace(self.directory / DAMAGED_FOLDER / path.name)

    def _listed_as_latest(self) -> Optional[str]:
        """`tf.train.latest_checkpoint` takes names for patterns, and an I/O error for no list."""
        try:
            text = (self.directory / "checkpoint").read_bytes()
            name = text_format.Merge(text, CheckpointState()).model_checkpoint_path
        except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError, text_format.ParseError):
            return None
        prefix = self.directory / name
        # The old format has no index, and the name of one in shards is a pattern.
        is_there = Path(f"{prefix}.index").exists() or paths_matching(prefix)
        return str(prefix) if name and is_there else None

    def list_for_tensorflow(self, steps: List[int]) -> None:
        """Only those that hold the model and will stay, since its readers would take any."""
        manifests = map(self.describe, sorted(steps))
        usable = [each.step for each in manifests if each.has_mean and not each.is_timed]
        # Bare names, so that the directory can be moved.
        names = [Path(self.prefix(step)).name for step in usable]
        if not names:
            with contextlib.suppress(FileNotFoundError):
                (self.directory / "checkpoint").unlink()
            return
        lines = [f'model_checkpoint_path: "{names[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{name}"' for name in names]
        write_text(self.directory / "checkpoint", "\n".join(lines) + "\n")

    def manifests_last(self, steps: List[int]) -> List[Path]:
        """The files of these steps, in an order in which half a copy does not count."""
        files = {path: step for path, step in self._files().items() if step in steps}
        return sorted(files, key=lambda path: path == self._manifest_path(files[path]))

    def _files(self) -> Dict[Path, int]:
        paths = self.directory.iterdir() if self.directory.is_dir() else []
        matches = {path: _FILE.fullmatch(path.name) for path in paths}
        return {path: int(match.group(1)) for path, match in matches.items() if match}

    def _part_path(self, step: int, rank: int) -> Path:
        return Path(f"{self.prefix(step)}.rank-{rank}.npz")

    def _manifest_path(self, step: int) -> Path:
        return Path(f"{self.prefix(step)}.ranks.json")


def member_directory(directory: Path, member: int) -> Path:
    """Where one member of an ensemble keeps what a single model keeps in `directory`."""
    return directory / f"member-{member}"
