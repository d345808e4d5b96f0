"""Named data sets, from a server on the loopback that holds generated stand-ins."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwire.errors import DataError
from gradwire.pipelines.io import downloads
from gradwire.pipelines.io.public_sets import PUBLIC_SETS
from tests.ranks import run_cli


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.missing_bytes))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.missing_bytes = {}, [], 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(downloads.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("GRADWIRE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def pack(download):
    """Each member holds its own name. An archive also has one that would leave its folder."""
    if download.is_single_file:
        return gzip.compress(download.members[0].encode())
    packed, names = io.BytesIO(), [*download.members, "../stray"]
    if download.file.endswith(".zip"):
        with zipfile.ZipFile(packed, "w") as archive:
            for name in names:
                archive.writestr(name, name)
    else:
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = len(name)
                archive.addfile(member, io.BytesIO(name.encode()))
    return packed.getvalue()


def publish(name, server, monkeypatch):
    stand_ins = []
    for download in PUBLIC_SETS[name].downloads:
        content = server.files[download.file] = pack(download)
        content = gzip.decompress(content) if download.is_single_file else content
        stand_ins.append(download._replace(md5=hashlib.md5(content).hexdigest()))
    monkeypatch.setitem(PUBLIC_SETS, name, PUBLIC_SETS[name]._replace(downloads=stand_ins))
    return stand_ins


@pytest.mark.parametrize("name", PUBLIC_SETS)
def test_a_set_is_downloaded_once_even_by_several_at_a_time(name, server, monkeypatch, capsys):
    wanted = publish(name, server, monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(downloads.locate, [name, name, name.upper()]))
    members = [member for download in wanted for member in download.members]
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        member.split("/")[-1]: member for member in members
    }
    assert downloads.locate(name) == folder and len(server.requests) == len(wanted)
    assert not list(folder.parents[1].rglob("stray"))
    assert "0.0 of 0.0 MB" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["MD5", "connection ended", "larger than", "Not Found"])
def test_what_arrives_is_checked_and_the_next_run_mends_it(fault, server, monkeypatch, tmp_path):
    publish("movielens-1m", server, monkeypatch)
    good = dict(server.files)
    server.missing_bytes = {"connection ended": 5, "larger than": 10**9}.get(fault, 0)
    if fault in ("MD5", "Not Found"):
        server.files["ml-1m.zip"] = b"<html>Sign in" if fault == "MD5" else None
    with pytest.raises(DataError, match=fault):
        downloads.locate("movielens-1m")
    assert not list((tmp_path / "data" / "movielens-1m").iterdir())
    server.files, server.missing_bytes = good, 0
    assert (downloads.locate("movielens-1m") / "ratings.dat").exists()


def test_a_file_that_was_put_there_is_checked_and_used(server, monkeypatch, tmp_path):
    publish("cifar10", server, monkeypatch)
    archive = tmp_path / "data" / "cifar10" / "cifar-10-binary.tar.gz"
    archive.parent.mkdir(parents=True)
    archive.write_bytes(server.files[archive.name][:-1])
    with pytest.raises(DataError, match=f"{archive}: its MD5"):
        downloads.locate("cifar10")
    archive.write_bytes(server.files[archive.name])
    assert (downloads.locate("cifar10") / "test_batch.bin").exists()
    assert archive.exists() and not server.requests


def test_a_folder_of_that_name_wins(server, tmp_path):
    (tmp_path / "mnist").mkdir()
    assert downloads.locate("mnist").resolve() == tmp_path / "mnist" and not server.requests


def test_offline_the_command_says_where_to_put_the_files(server, tmp_path):
    server.shutdown()
    server.server_close()
    job = run_cli("--model", "mnist", "--data", "mnist")
    message = job.stderr.splitlines()[-1]
    assert job.returncode == 2 and "Traceback" not in job.stderr
    assert "t10k-labels-idx1-ubyte.gz" in message and str(tmp_path / "data" / "mnist") in message
