"""What a comparison holds its later runs to, and what each row gets."""

import argparse
import json

import pytest

from gradwire.cli import flags, training
from gradwire.errors import DataError, UsageError
from gradwire.jobs.compare import flags_of_rows, with_change_step
from gradwire.jobs.comparison import Comparison, Row
from gradwire.jobs.request import CompareRequest, JobFlags
from gradwire.jobs.spec import JobSpec, resolve


def comparison_of(words):
    parser = argparse.ArgumentParser()
    training.add_compare(parser)
    request = flags.request_from(parser.parse_args(words.split()), CompareRequest)
    return Comparison(request.job, list(map(Row.parse, request.compressors)), "two ranks")


def test_later_runs_are_held_to_the_flags_of_the_first(tmp_path):
    first = comparison_of(
        "--model ncf --ratio 0.1 --set steps=5 learning_rate=1 --compressors none"
    )
    first.save(tmp_path)

    def continued(words):
        wanted = comparison_of(words)
        return Comparison.load(tmp_path, wanted.flags).continued_by(wanted, tmp_path)

    untrained = continued("--ratio 0.2").flags
    assert (untrained.model, untrained.ratio) == ("ncf", 0.2)
    (tmp_path / "none").mkdir()
    (tmp_path / "none" / "checkpoint").touch()
    assert continued("") == first
    longer = continued("--model ncf --seed 0 --epochs 2").flags
    assert (longer.epochs, longer.ratio, longer.set) == (2, 0.1, {"learning_rate": "1"})
    for words, message in [
        ("--ratio 0.2", "with --ratio 0.1"),
        ("--batch-size 4", "without --batch-size"),
        ("--set learning_rate=2", "with --set learning_rate=1"),
    ]:
        with pytest.raises(UsageError, match=message):
            continued(words)
    for text, message in [("{", "compare.json cannot be read"), ('{"version": 4}', "Upgrade")]:
        (tmp_path / "compare.json").write_text(text)
        with pytest.raises(DataError, match=message):
            continued("")


def test_a_stored_unet_and_a_new_row_beside_it_keep_the_first_recipe(tmp_path):
    first = {"steps": 700, "optimizer": "rmsprop", "learning_rate": 6e-4, "validation_share": 0}
    first.update(loss_fn_name="dice_and_entropy", max_gradient_norm=0, learning_rate_minimum=3e-5)
    comparison = {"version": 2, "cluster": "", "flags": {"set": {}}, "compressors": ["none"]}
    (tmp_path / "compare.json").write_text(json.dumps(comparison))
    (tmp_path / "none").mkdir()
    (tmp_path / "none" / "checkpoint").touch()
    for _ in range(2):
        found = Comparison.load(tmp_path, JobFlags())
        assert resolve(found.flags).params.items() >= first.items()
        found.save(tmp_path)

    job = {"version": 2, "model": "unet", "grace": {"compressor": "none"}, "data_fingerprint": ""}
    (tmp_path / "settings.json").write_text(json.dumps({**job, "params": {"steps": 700}}))
    assert JobSpec.load(tmp_path).task().params.items() >= first.items()


def test_each_compressor_gets_the_parameters_that_it_has():
    def sets(words, earlier=()):
        shared, rows, *_ = comparison_of(words)
        return [each.set for each in flags_of_rows(with_change_step(shared), rows, earlier)]

    words = "--sync adaptive --steps 10 --set momentum_factor=0 compress_ratio=0.5 --compressors"
    assert sets(f"{words} topk@0.1,topk,powersgd") == [
        {"sync_change_step": "5"},
        {"sync_change_step": "5", "compress_ratio": "0.5"},
        {"sync_change_step": "5", "momentum_factor": "0"},
    ]
    with pytest.raises(UsageError, match="For topk: --set momentum_factor: this job has no such"):
        sets(f"{words} topk")
    assert "momentum_factor" not in sets(f"{words} topk", earlier=["momentum_factor"])[0]
