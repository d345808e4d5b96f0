"""Building the ops: once, under a lock, and again when the binary is not the right one."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradwire.cc_ops import build
from gradwire.errors import SetupError
from tests.ranks import CHECKOUT


def start_build(home, **env):
    return subprocess.Popen(
        [sys.executable, "-m", "gradwire.cc_ops.build"],
        cwd=CHECKOUT,
        env={**os.environ, "GRADWIRE_HOME": str(home), **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """A home with a finished build, and no compiler."""
    library = build.ensure_built()
    others = build.onednn_library(), build.loopback_library()
    for each in {library, *map(build.ensure_built, others)}:
        shutil.copytree(each.parent, tmp_path / "ops" / each.parent.name)
    monkeypatch.setenv("GRADWIRE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    return tmp_path / "ops" / library.parent.name / library.name


def test_four_processes_mend_a_cut_off_build_with_one_compilation(copied, tmp_path):
    whole = shutil.copy(copied, tmp_path / "whole.so")
    copied.write_bytes(copied.read_bytes()[:1000])
    (copied.parent / "objects").mkdir()
    (copied.parent / "objects" / "0.o").write_text("left by a build that was killed")
    # It writes the finished library to the path after `-o`. Every set-up runs the real one.
    script = f'for last; do :; done; cp {shlex.quote(str(whole))} "$last"'
    compiler = f"sh -c {shlex.quote(script)} --"
    processes = [start_build(tmp_path, CXX=compiler) for _ in range(4)]
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, outputs
    assert {Path(stdout.splitlines()[0]) for stdout, _ in outputs} == {copied}
    assert sum("Compiling" in stderr for _, stderr in outputs) == 1
    assert copied.read_bytes() == whole.read_bytes() and not (copied.parent / "objects").exists()


def test_a_finished_build_needs_no_compiler_and_writes_nothing(copied):
    copied.with_name("lock").unlink()
    before = sorted(copied.parent.iterdir())
    assert build.ensure_built() == copied
    assert sorted(copied.parent.iterdir()) == before


def test_a_binary_of_other_sources_is_not_used(copied, tmp_path, monkeypatch):
    sources = tmp_path / "sources"
    shutil.copytree(build.SOURCES, sources)
    monkeypatch.setattr(build, "SOURCES", sources)
    assert build.ensure_built() == copied
    with (sources / "codecs" / "topk.h").open("a") as header:
        header.write("// changed\n")
    with pytest.raises(SetupError, match="need a C.. compiler.*no-such-compiler.*Install g"):
        build.ensure_built()


def test_a_failing_compiler_is_quoted(copied, monkeypatch):
    copied.unlink()
    monkeypatch.setenv("CXX", "sh -c 'echo out of inodes; exit 3' --")
    with pytest.raises(SetupError, match="exited with 3.\nout of inodes"):
        build.ensure_built()


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADWIRE_HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="Cannot build .*file.*GRADWIRE_HOME"):
        build.ensure_built()
