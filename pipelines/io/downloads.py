"""Public data sets by name, downloaded once. `-m` with a set's name fetches that set.

The command line imports this module without a stack, so packages are imported when they are needed.
"""

import contextlib
import gzip
import hashlib
import http
import itertools
import os
import shutil
import ssl
import sys
import tarfile
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Callable, Iterator, List, Optional, Union, cast

from gradwire.errors import DataError, tell
from gradwire.files import atomic_write, file_lock, gradwire_home, user_path
from gradwire.lazy import import_needed
from gradwire.pipelines.io.public_sets import PUBLIC_SETS, Download

MIRROR_VARIABLE = "GRADWIRE_DATA_MIRROR"

_PURPOSE = "Downloading a data set"
_TIMEOUT_SECONDS = 30
_BACKOFF_SECONDS = 2.0
_CHUNK_BYTES = 1 << 16
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_UNPACKED_RATIO = 30  # More than any of the files grows by.


class _BadDownload(Exception):
    """What arrived is not the published file."""


def locate(data: Union[str, "os.PathLike[str]"]) -> Path:
    """A path as it is, or the folder of a public set. A path that exists wins over a name."""
    path, name = user_path(data), str(data).lower()
    return fetch(name) if name in PUBLIC_SETS and not path.exists() else path


def needs_download(data: str) -> bool:
    """Whether `locate` would have to fetch something."""
    name = data.lower()
    return name in PUBLIC_SETS and not user_path(data).exists() and bool(_missing(name))


def ensure_on_this_host(data_path: Optional[str]) -> None:
    """For a rank, if the launcher has found a public set there, perhaps on a disk of its own."""
    path = Path(data_path or "")
    if path.name in PUBLIC_SETS and path == _folder(path.name).resolve():
        fetch(path.name)


def fetch(name: str) -> Path:
    """The set's folder, with all its files. Several processes may ask at once."""
    folder = _folder(name)
    if not _missing(name):
        return folder
    try:
        with file_lock(folder.with_suffix(".lock"), lambda: tell(f"Waiting for {name} to arrive")):
            folder.mkdir(exist_ok=True)
            if _missing(name):
                tell(f"{name}: {PUBLIC_SETS[name].credit}")
            for download in _missing(name):
                _provide(name, download, folder)
    except OSError as error:
        raise DataError(f"Cannot keep {name} in {folder}: {error.strerror or error}.") from None
    return folder


def _folder(name: str) -> Path:
    return gradwire_home() / "data" / name


def _missing(name: str) -> List[Download]:
    return [
        download
        for download in PUBLIC_SETS[name].downloads
        if not all((_folder(name) / Path(member).name).is_file() for member in download.members)
    ]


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
        except (_BadDownload, OSError) as error:
            causes.append(f"{url}: {error}")
            continue
        os.replace(partial, archive)
        return
    files = ", ".join(one.file for one in PUBLIC_SETS[name].downloads)
    kept = (
        f" The {_size(partial):,} bytes so far are kept, to go on from." if _size(partial) else ""
    )
    raise DataError(
        f"Cannot download {name} ({'; '.join(causes)}). Get {files} from {download.sites[0]} in "
        f"another way, put that in {archive.parent}, and run the command again.{kept}"
    )


def _receive_checked(url: str, partial: Path, download: Download) -> None:
    """Keeps what a failed transfer has brought, and nothing that has proved wrong."""
    is_resumed = _size(partial) > 0
    tell(f"Downloading {url}")
    try:
        if url.startswith("file:"):  # requests speaks only HTTP.
            urllib.request.urlretrieve(url, partial)
        else:
            _receive_patiently(url, partial, download.most_bytes)
        _check(download, partial)
    except _BadDownload:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()
        if not is_resumed:
            raise
        _receive_checked(url, partial, download)  # The fault may be in what an earlier run left.


def _receive_patiently(url: str, target: Path, most_bytes: int) -> None:
    """requests repeats a refused request. A broken transfer goes on while it gets further."""
    requests = import_needed("requests", _PURPOSE)
    retry = requests.adapters.Retry(
        2, status_forcelist=_PASSING_STATUSES, backoff_factor=_BACKOFF_SECONDS
    )
    trusted = ssl.get_default_verify_paths().cafile or True  # This follows SSL_CERT_FILE.
    with requests.Session() as session:
        for adapter in session.adapters.values():
            adapter.max_retries = retry
        while True:
            start = _size(target)
            headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-" if start else None}
            reply = session.get(
                url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS, verify=trusted
            )
            if start and reply.status_code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # All of it is here.
            reply.raise_for_status()
            try:
                return _save(reply, target, most_bytes)
            except requests.urllib3.exceptions.HTTPError as error:
                if _size(target) <= start:
                    raise ConnectionError(error) from None


def _save(reply: Any, target: Path, most_bytes: int) -> None:
    if reply.headers.get("Content-Type", "").startswith("text/html"):
        raise ConnectionError("the answer is a web page, such as a proxy's")
    tqdm = import_needed("tqdm", _PURPOSE).tqdm
    is_resumed = reply.status_code == http.HTTPStatus.PARTIAL_CONTENT
    with target.open("ab" if is_resumed else "wb") as file:
        total = file.tell() + int(reply.headers.get("Content-Length") or 0)
        with tqdm(
            initial=file.tell(), total=total, unit="B", unit_scale=True, mininterval=2
        ) as bar:
            for chunk in reply.raw.stream(_CHUNK_BYTES, decode_content=False):
                bar.update(file.write(chunk))
                if max(file.tell(), total) > most_bytes:
                    raise _BadDownload(f"it is larger than {most_bytes:,} bytes")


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


if __name__ == "__main__":
    locate(sys.argv[1])
