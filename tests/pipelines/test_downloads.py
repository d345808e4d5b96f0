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
from gradwire.files import gradwire_home
from gradwire.pipelines.io import downloads
from gradwire.pipelines.io.public_sets import PUBLIC_SETS
from tests.ranks import run_cli

OPS = gradwire_home() / "ops"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.has_ranges
        if status != 200 or start >= len(content):
            self.send_error(416 if status == 200 else status)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start + self.server.missing_bytes))
        self.send_header("Content-Type", "text/html" if content[:1] == b"<" else "application/zip")
        self.end_headers()
        self.server.sent += self.wfile.write(content[start:][: self.server.most_bytes])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.missing_bytes = {}, [], 0
        server.statuses, server.has_ranges, server.most_bytes, server.sent = [], True, None, 0
        monkeypatch.setattr(downloads, "_BACKOFF_SECONDS", 0)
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
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["MD5", "larger than", "Not Found"])
def test_what_arrives_is_checked_and_the_next_run_mends_it(fault, server, monkeypatch, tmp_path):
    publish("movielens-1m", server, monkeypatch)
    good = dict(server.files)
    server.missing_bytes = 10**9 * (fault == "larger than")
    if fault in ("MD5", "Not Found"):
        server.files["ml-1m.zip"] = b"Sign in" if fault == "MD5" else None
    with pytest.raises(DataError, match=fault):
        downloads.locate("movielens-1m")
    assert not list((tmp_path / "data" / "movielens-1m").iterdir())
    server.files, server.missing_bytes = good, 0
    assert (downloads.locate("movielens-1m") / "ratings.dat").exists()


def test_a_download_goes_on_where_a_connection_ended(server, monkeypatch):
    publish("movielens-1m", server, monkeypatch)
    server.most_bytes, server.statuses = 50, [503, 200, 503]

    assert (downloads.locate("movielens-1m") / "ratings.dat").exists()
    assert server.sent == len(server.files["ml-1m.zip"])


@pytest.mark.parametrize("then", ["resumes", "has no ranges", "has another file"])
def test_the_next_run_goes_on_from_what_has_arrived(then, server, monkeypatch):
    publish("movielens-1m", server, monkeypatch)
    good = server.files["ml-1m.zip"]
    server.files["ml-1m.zip"] = good[::-1] if then == "has another file" else good
    server.most_bytes, server.statuses = 50, [200, 503, 503, 503]
    with pytest.raises(DataError, match="The 50 bytes so far are kept"):
        downloads.locate("movielens-1m")
    server.files["ml-1m.zip"], server.has_ranges = b"<html>Sign in", False
    with pytest.raises(DataError, match="a web page.*The 50 bytes so far are kept"):
        downloads.locate("movielens-1m")
    server.files["ml-1m.zip"], server.most_bytes = good, None
    server.has_ranges = then != "has no ranges"

    assert (downloads.locate("movielens-1m") / "ratings.dat").exists()
    assert (server.sent < len(good) + 50) == (then == "resumes")


def test_a_rank_fetches_the_set_that_the_launcher_has_on_its_own_disk(
    server, monkeypatch, tmp_path
):
    publish("movielens-1m", server, monkeypatch)
    downloads.ensure_on_this_host(str(tmp_path / "mine" / "movielens-1m"))
    assert not server.requests
    downloads.ensure_on_this_host(str(tmp_path / "data" / "movielens-1m"))
    assert (tmp_path / "data" / "movielens-1m" / "ratings.dat").exists()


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


def test_a_mirror_may_be_a_local_folder(server, monkeypatch, tmp_path):
    publish("movielens-1m", server, monkeypatch)
    (tmp_path / "ml-1m.zip").write_bytes(server.files["ml-1m.zip"])
    monkeypatch.setenv(downloads.MIRROR_VARIABLE, tmp_path.as_uri())
    assert (downloads.locate("movielens-1m") / "ratings.dat").exists()


def test_a_server_that_is_down_is_named(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError, match="ml-1m.zip: .*Connection refused.*in another way"):
        downloads.locate("movielens-1m")


def test_a_folder_of_that_name_wins(server, tmp_path):
    (tmp_path / "mnist").mkdir()
    assert downloads.locate("mnist").resolve() == tmp_path / "mnist" and not server.requests


def test_without_the_files_the_command_says_where_to_put_the_files(server, tmp_path):
    (tmp_path / "ops").symlink_to(OPS)
    job = run_cli("--model", "mnist", "--data", "mnist")
    message = job.stderr.splitlines()[-1]
    assert job.returncode == 2 and "Traceback" not in job.stderr
    assert "t10k-labels-idx1-ubyte.gz" in message and str(tmp_path / "data" / "mnist") in message
