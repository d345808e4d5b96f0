"""`train` and `sample` on the built-in models, in the tests' own ranks."""

from unittest import mock

import pytest
from PIL import Image

from gradwire.collectives.group import Group
from gradwire.errors import TrainingError, UsageError
from gradwire.gathering import shards
from tests.cli.jobs import result_in
from tests.graph_helpers import from_all_ranks
from tests.jobs.commands import run, working_in
from tests.jobs.test_conformance import FLOW
from tests.jobs.test_job_folders import TINY, arrays, trained

pytestmark = pytest.mark.unoptimized


@pytest.mark.ranks(3)
def test_dense_training_on_three_ranks_resumes_exactly_and_counts_epochs(shared_dir):
    def train(folder, epochs):
        run(*TINY, "--data", shared_dir / "data.npz", "--model-dir", folder, "--epochs", epochs)
        return result_in(folder)

    from_all_ranks(Group().rank == 0 and arrays(shared_dir / "data.npz"))
    first = train(shared_dir / "resumed", 1)
    calm, resumed = train(shared_dir / "calm", 2), train(shared_dir / "resumed", 2)
    assert calm["steps"] == 2 * first["steps"] > 0
    assert calm["weights_sha256"] == resumed["weights_sha256"] == calm["weights_sha256"][:1] * 3
    assert calm["bytes_per_step"] == calm["dense_bytes_per_step"]


@pytest.mark.ranks(1)
def test_init_from_takes_the_weights_alone_into_a_default_folder(shared_dir):
    job = trained(shared_dir, "--compressor", "topk", "--precision", "fp16", "--loss-scale", 2)
    with working_in(shared_dir):
        run(*TINY, "--data", "data.npz", "--init-from", job, "--steps", 0)
    (folder,) = (shared_dir / "runs").iterdir()
    result = result_in(folder)
    assert result["steps"] == 0 and result["weights_sha256"] == result_in(job)["weights_sha256"]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "flags, message",
    [
        ("--precision fp16 --loss-scale 1e18", "50 steps in a row overflowed"),
        ("--compressor topk --communicator allreduce", "communicator 'allgather'"),
        ("--batch-size 4000", "Use --batch-size"),
    ],
)
def test_a_job_that_cannot_work_saves_nothing(shared_dir, flags, message):
    error = TrainingError if "overflow" in message else UsageError
    with pytest.raises(error, match=message):
        trained(shared_dir, *flags.split())
    assert not list(shared_dir.glob("job/model.ckpt*"))
    assert (shared_dir / "job").exists() == (error is TrainingError)


@pytest.mark.ranks(2)
def test_a_flow_inverts_and_its_samples_are_those_of_one_rank(shared_dir):
    job = ("--model-dir", shared_dir / "job")
    run("--model", "flow", "--compressor", "topk", "--steps", 2, *job, "--set", *FLOW.split())
    metrics = result_in(shared_dir / "job")["metrics"]
    assert 0 < metrics["bits_per_dim"] < 30 and metrics["inversion_error"] < 1e-3
    run("sample", *job, "--count", 5, "--out", shared_dir / "2.png")
    with mock.patch.multiple(shards, shard=list, unshard=list):
        run("sample", *job, "--count", 5, "--out", shared_dir / "1.png")
    one, two = (Image.open(shared_dir / f"{ranks}.png") for ranks in (1, 2))
    assert one.tobytes() == two.tobytes() and len(set(one.getdata())) > 20
