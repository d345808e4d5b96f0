from types import SimpleNamespace

import pytest

from tests.cli.jobs import WAVES_JOB, result_in, succeed, train_flags, write_data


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


@pytest.fixture(scope="package")
def calm_folder(tmp_path_factory):
    """That of an undisturbed `WAVES_JOB` on two ranks."""
    folder = tmp_path_factory.mktemp("calm")
    succeed(*WAVES_JOB, "--model-dir", folder)
    return folder


@pytest.fixture
def calm(calm_folder):
    return result_in(calm_folder)
