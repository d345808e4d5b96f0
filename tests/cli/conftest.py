from types import SimpleNamespace

import pytest

from tests.cli.jobs import result_in, succeed, train_flags, write_data


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "my <b>parts")


@pytest.fixture(scope="package")
def trained(data, tmp_path_factory):
    """An undisturbed job on two ranks, with loss scaling that skips its first steps."""
    folder = tmp_path_factory.mktemp("trained") / "job"
    options = ("--steps", 24, "--checkpoint_every", 12, "--precision", "fp16")
    job = succeed(*train_flags(data, folder, *options))
    return SimpleNamespace(folder=folder, options=options, job=job, result=result_in(folder))
