from types import SimpleNamespace

import pytest

from tests.cli.jobs import WAVES_JOB, result_in, succeed, train_flags, write_data


def finished(folder, *words):
    job = succeed(*words)
    return SimpleNamespace(folder=folder, job=job, result=result_in(folder))


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "my <b>parts")


@pytest.fixture(scope="package")
def trained(data, tmp_path_factory):
    """The U-Net at its full width, on two ranks."""
    folder = tmp_path_factory.mktemp("trained") / "job"
    return finished(folder, *train_flags(data, folder, "--steps", 24))


@pytest.fixture(scope="package")
def calm(tmp_path_factory):
    """An undisturbed job on two ranks, with loss scaling."""
    folder = tmp_path_factory.mktemp("calm") / "job"
    return finished(folder, *WAVES_JOB, "--model-dir", folder)
