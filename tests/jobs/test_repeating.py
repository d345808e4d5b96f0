"""A run can be repeated from its folder: `--config`, runs.json and train.log."""

import json
import re
import socket

import pytest

from gradwire.errors import UsageError
from tests.cli.jobs import result_in
from tests.jobs.commands import run
from tests.jobs.plain_models import RECORDING, write_model
from tests.jobs.test_job_folders import trained

pytestmark = [pytest.mark.ranks(1), pytest.mark.unoptimized]


def settings_in(folder):
    return json.loads((folder / "settings.json").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        "--compressor topk --ratio 0.2 --seed 3 --precision fp16 --loss-scale 4 --evaluations 2",
        "--sync averaging --compressor qsgd --set sync_every=2 quantum_num=9 optimizer=momentum",
    ],
)
def test_a_config_repeats_a_job(shared_dir, flags):
    job = trained(shared_dir, *flags.split())
    run("--config", job, "--model-dir", shared_dir / "again")
    assert settings_in(shared_dir / "again") == settings_in(job)
    assert result_in(shared_dir / "again")["weights_sha256"] == result_in(job)["weights_sha256"]


def test_flags_win_over_a_config(shared_dir):
    model = write_model(shared_dir, RECORDING)
    run(*model, "--compressor", "topk", "--ratio", 0.5, "--epochs", 1, "--set", "name=a", "count=8")
    config = ("--config", shared_dir / "job/settings.json", *model[:2], "--model-dir")
    run(*config, shared_dir / "a", "--steps", 2, "--ratio", 0.25, "--set", "count=10")
    found = settings_in(shared_dir / "a")
    assert (found["epochs"], found["grace"]["compress_ratio"]) == (None, 0.25)
    assert [found["params"][key] for key in ("steps", "count", "name")] == [2, 10, "a"]
    run(*config, shared_dir / "b", "--compressor", "fp16")
    found = settings_in(shared_dir / "b")
    assert (found["epochs"], found["grace"]["communicator"]) == (1, "allreduce")
    run("compare", *config, shared_dir / "c", "--compressors", "none")
    assert settings_in(shared_dir / "c/none")["params"]["count"] == 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_be_written_by_hand(shared_dir, encoding):
    (shared_dir / "my.json").write_text('{"seed": 2,\r\n"params": {"steps": 3}}', encoding)
    run(*write_model(shared_dir), "--config", shared_dir / "my.json")
    assert (result_in(shared_dir / "job")["steps"], settings_in(shared_dir / "job")["seed"]) == (
        3,
        2,
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"sead": 1}', "no setting 'sead'. Did you mean seed"),
        ('{"steps": 1}', 'It goes within "params"'),
        ('{"seed": -1}', "'-1' is not a whole number"),
        ('{"params": {"learning_rat": 1}}', "learning_rat: .*Did you mean learning_rate"),
        ('{"params": {"crop_size": 1.5}}', "must be a whole number"),
        ('{"params": 3}', "must be an object"),
        ('{"grace": {"compressor": "topq"}}', "Did you mean topk"),
        ('{"seed": 1,}', "line 1 column 12"),
        ("[]", "not a JSON object"),
        ('{"model": 3}', '"model" must be a string; got 3'),
        ('{"data_path": ["a"]}', '"data_path" must be a string'),
        ('{"grace": {"compressor": {}}}', '"compressor" must be a string'),
        ('{"seed": [1]}', '"seed" must be a whole number'),
        ('{"params": null}', '"params" must be an object'),
        ('{"version": "4"}', '"version" must be a whole number'),
        (r'{"data_path": "a\u0000b"}', "'data_path' holds a NUL"),
        (r'{"params": {"encoder": "\ud800"}}', "'encoder' holds a NUL, or half of a character"),
        ('{"params": {"shrink": ' + "[" * 2000, '"shrink" is nested more than 32 levels'),
    ],
)
def test_a_fault_in_a_config_is_named_with_its_file(shared_dir, text, message):
    (shared_dir / "my.json").write_text(text)
    with pytest.raises(UsageError, match=f"my.json.*{message}"):
        run("--config", shared_dir / "my.json", "--model-dir", shared_dir / "job")
    assert not (shared_dir / "job").exists()


def test_a_huge_config_is_refused_unread(shared_dir):
    with (shared_dir / "my.json").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(UsageError, match="my.json cannot be read: it is larger than 32 MiB"):
        run("--config", shared_dir / "my.json", "--model-dir", shared_dir / "job")


def test_the_folder_records_each_run_and_keeps_a_log(shared_dir):
    flags = write_model(shared_dir)
    run(*flags, "--steps", 2)
    printed = run(*flags, "--steps", 3, "--set", "learning_rate=0.5")
    first, second = json.loads((shared_dir / "job/runs.json").read_text())["runs"]
    assert second["command"].endswith("--steps 3 --set learning_rate=0.5")
    assert second["changed_settings"] == {"steps": [2, 3], "learning_rate": [1.0, 0.5]}
    assert (first["steps"], second["steps"], second["ending"]) == ([0, 2], [2, 3], "finished")
    assert first["versions"]["tensorflow"].startswith("1.15")
    assert first["hosts"] == {socket.gethostname(): 1} and first["started"] <= second["ended"]

    lines = (shared_dir / "job/train.log").read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ", line) for line in lines)
    assert set(filter(None, printed.splitlines())) <= {line[21:] for line in lines}
