"""`train` on two hosts that share no model directory."""

import os
import subprocess

import pytest

from gradwire.launcher.namespaces import NamespacesUnavailableError, linked_hosts
from tests.cli.jobs import ONE_THREAD, WAVES, result_in, succeed
from tests.ranks import finish


def test_it_resumes_to_the_weights_of_one_host(tmp_path):
    private, flags = tmp_path / "private", (*WAVES[:2], "--compressor", "topk", "--model-dir")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with linked_hosts(2, private=[private], cores_each=1) as hosts:
            for steps in (3, 6):
                command = hosts.gradwire(*flags, private / "job", "--steps", steps)
                environ = {**os.environ, **ONE_THREAD}
                job = finish(subprocess.Popen(command, env=environ, text=True, **pipes))
                assert job.returncode == 0, job.stdout
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))
    succeed(*flags, tmp_path / "alone", "--steps", 6)

    assert "Resuming" in job.stdout
    expected = result_in(tmp_path / "alone")["weights_sha256"]
    assert result_in(private / "host0/job")["weights_sha256"] == expected
