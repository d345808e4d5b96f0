"""`train` and `sample` on the built-in models, in the tests' own ranks."""

import pytest

from gradwire.collectives.group import Group
from gradwire.errors import TrainingError, UsageError
from tests.cli.jobs import result_in
from tests.graph_helpers import from_all_ranks
from tests.jobs.commands import run, working_in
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


@pytest.mark.ranks(2)
def test_loss_scaling_skips_the_first_steps_and_counts_them(shared_dir):
    said = run(*TINY, "--precision", "fp16", "--steps", 2, "--model-dir", shared_dir)
    result = result_in(shared_dir)
    assert result["steps"] == 2 and 0 < result["skipped_steps"] < 50
    assert "computes in float32" in said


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
