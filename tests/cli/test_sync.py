"""`--sync` through the command line's own loop."""

from tests.cli.jobs import SMALL, result_in, succeed


def test_compressed_averaging_resumes_exactly_across_its_change_to_sgd(tmp_path):
    def train(folder, steps):
        sync = ("--sync", "adaptive", "--set", "sync_every=2", "sync_change_step=8")
        flags = ("--compressor", "topk", "--batch-size", 2, "--model-dir", tmp_path / folder)
        succeed("--model", "mnist", *sync, *flags, "--steps", steps)
        return result_in(tmp_path / folder)["weights_sha256"]

    assert len(set(train("resumed", 6))) == 2
    calm = train("calm", 10)
    assert train("resumed", 10) == calm and len(set(calm)) == 1


def test_pair_averaging_is_saved_and_scored_on_the_way(data, tmp_path):
    flags = ("--sync", "pair", "--data", data, "--model-dir", tmp_path)
    job = succeed(*SMALL, *flags, "--steps", 40, "--evaluations", 2)
    result = result_in(tmp_path)
    assert result["steps"] == 40 and len(set(result["weights_sha256"])) == 2
    assert "  dice_defective 0." in job.stdout and job.stderr == ""


def test_a_run_that_exchanges_nothing_reports_that(tmp_path):
    flags = ("--model", "mnist", "--sync", "pair", "--np", 1, "--steps", 2)
    assert "Payload per step  0 B of " in succeed(*flags, "--model-dir", tmp_path).stdout
