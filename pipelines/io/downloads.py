"""Public data sets by name, downloaded once. Only the standard library is imported."""

import contextlib
import gzip
import hashlib
import http.client
import itertools
import os
import shutil
import socket
import ssl
import sys
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import IO, Callable, Iterator, List, Optional, Union, cast

from gradwire.errors import DataError
from gradwire.files import atomic_write, file_lock, gradwire_home, user_path
from gradwire.pipelines.io.public_sets import PUBLIC_SETS, Download

MIRROR_VARIABLE = "GRADWIRE_DATA_MIRROR"

_TIMEOUT_SECONDS = 30
_PROGRESS_SECONDS = 2.0
_CHUNK_BYTES = 1 << 16
_PAUSES = (1.0, 4.0)  # Seconds between attempts that bring nothing.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_UNPACKED_RATIO = 30  # More than any of the files grows by.
_TRANSFER_ERRORS = (OSError, ValueError, http.client.HTTPException)


class _BadDownload(Exception):
    """What arrived is not the published file."""


def locate(data: Union[str, "os.PathLike[str]"]) -> Path:
    """A path as it is, or the folder of a public set. A path that exists wins over a name."""
    path, name = user_path(data), str(data).lower()
    return fetch(name) if name in PUBLIC_SETS and not path.exists() else path


def ensure_on_this_host(data_path: Optional[str]) -> None:
    """For a rank, if the launcher has found a public set there, perhaps on a disk of its own."""
    path = Path(data_path or "")
    if path.name in PUBLIC_SETS and path == _folder(path.name).resolve():
        fetch(path.name)


def fetch(name: str) -> Path:
    """The set's folder, with all its files. Several processes may ask at once."""
    folder, public = _folder(name), PUBLIC_SETS[name]
    if all(_is_there(download, folder) for download in public.downloads):
        return folder
    try:
        with file_lock(folder.with_suffix(".lock"), lambda: _say(f"Waiting for {name} to arrive")):
            folder.mkdir(exist_ok=True)
            missing = [one for one in public.downloads if not _is_there(one, folder)]
            if missing:
                _say(f"{name}: {public.credit}")
            for download in missing:
                _provide(name, download, folder)
    except OSError as error:
        raise DataError(f"Cannot keep {name} in {folder}: {error.strerror or error}.") from None
    return folder


def _folder(name: str) -> Path:
    return gradwire_home() / "data" / name


def _is_there(download: Download, folder: Path) -> bool:
    return all((folder / Path(member).name).is_file() for member in download.members)


def _provide(name: str, download: Download, folder: Path) -> None:
    archive = folder / download.file
    is_users = archive.exists()
    if is_users:
        try:
            _check(download, archive)
        except _BadDownload as error:
            raise DataError(
                f"{archive}: {error}. Remove it to download it anew. To use other data, give "
                "--data its path."
            ) from None
    else:
        _download(name, download, archive)
    with _members(download, archive) as open_member:
        for member in download.members:
            with open_member(member) as source, atomic_write(folder / Path(member).name) as target:
                shutil.copyfileobj(source, target)  # type: ignore[misc]
    if not is_users:
        archive.unlink()


def _download(name: str, download: Download, archive: Path) -> None:
    mirror = os.environ.get(MIRROR_VARIABLE)
    partial = archive.with_name(f"{archive.name}.partial")
    causes: List[str] = []
    for site in [mirror] if mirror else download.sites:
        url = f"{site.rstrip('/')}/{download.file}"
        try:
            _receive_checked(url, partial, download)
        except (_BadDownload, *_TRANSFER_ERRORS) as error:
            causes.append(f"{url}: {getattr(error, 'reason', None) or error}")
            continue
        os.replace(partial, archive)
        return
    files = ", ".join(one.file for one in PUBLIC_SETS[name].downloads)
    kept = f" The {_size(partial):,} bytes so far are kept, to go on from." * bool(_size(partial))
    raise DataError(
        f"Cannot download {name} ({'; '.join(causes)}). Get {files} from {download.sites[0]} in "
        f"another way, put that in {archive.parent}, and run the command again.{kept}"
    )


def _receive_checked(url: str, partial: Path, download: Download) -> None:
    """Keeps what a failed transfer has brought, and nothing that has proved wrong."""
    for is_last in (False, True) if _size(partial) else (True,):
        try:
            _receive_patiently(url, partial, download.most_bytes)
            return _check(download, partial)
        except _BadDownload:
            with contextlib.suppress(FileNotFoundError):
                partial.unlink()
            if is_last:  # Otherwise the fault may be in what an earlier run left.
                raise


def _receive_patiently(url: str, target: Path, most_bytes: int) -> None:
    """Goes on for as long as each attempt gets further."""
    _say(f"Downloading {url}")
    pauses, furthest = list(_PAUSES), _size(target)
    while True:
        try:
            return _receive(url, target, most_bytes)
        except _TRANSFER_ERRORS as error:
            if _size(target) > furthest:
                pauses, furthest = list(_PAUSES), _size(target)
            if not pauses or not _may_pass(error):
                raise
            _say(f"  {getattr(error, 'reason', None) or error}; trying again")
            time.sleep(pauses.pop(0))


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _PASSING_STATUSES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    passing = (ConnectionError, socket.timeout, http.client.HTTPException, ssl.SSLEOFError)
    return isinstance(cause, passing)


def _receive(url: str, target: Path, most_bytes: int) -> None:
    start = _size(target)
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        reply = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if start and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # All of it is here.
        raise
    if reply.headers.get_content_type() == "text/html":  # Before it replaces what has arrived.
        reply.close()
        raise ValueError("the answer is a web page, such as a proxy's")
    is_resumed = reply.getcode() == http.HTTPStatus.PARTIAL_CONTENT
    with reply, target.open("ab" if is_resumed else "wb") as file:
        length = int(reply.headers.get("Content-Length") or 0)
        total: Optional[int] = length + file.tell() if length else None
        shown_at = time.monotonic()
        for chunk in iter(lambda: reply.read(_CHUNK_BYTES), b""):
            file.write(chunk)
            if max(file.tell(), total or 0) > most_bytes:
                raise _BadDownload(f"it is larger than {most_bytes:,} bytes")
            if time.monotonic() > shown_at + _PROGRESS_SECONDS or file.tell() == total:
                shown_at = time.monotonic()
                whole = f" of {total / 1e6:.1f}" if total else ""
                _say(f"  {file.tell() / 1e6:.1f}{whole} MB")
        if total and file.tell() < total:
            raise ConnectionError(f"the connection ended after {file.tell():,} of {total:,} bytes")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _check(download: Download, path: Path) -> None:
    digest, chunks = hashlib.md5(), _UNPACKED_RATIO * download.most_bytes // _CHUNK_BYTES
    try:
        with gzip.open(path) if download.is_single_file else path.open("rb") as file:
            for chunk in itertools.islice(iter(lambda: file.read(_CHUNK_BYTES), b""), chunks):
                digest.update(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise _BadDownload(f"it is damaged ({error})") from None
    if digest.hexdigest() != download.md5:
        raise _BadDownload(
            f"its MD5 is {digest.hexdigest()}, and the published file's is {download.md5}"
        )


@contextlib.contextmanager
def _members(download: Download, archive: Path) -> Iterator[Callable[[str], IO[bytes]]]:
    """Yields a function that opens a member. No name in an archive decides where a file goes."""

    def open_whole(member: str) -> IO[bytes]:
        return gzip.open(archive)  # type: ignore[return-value]

    if download.is_single_file:
        yield open_whole
    elif archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield zipped.open
    else:
        with tarfile.open(archive) as packed:
            yield cast(Callable[[str], IO[bytes]], packed.extractfile)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
