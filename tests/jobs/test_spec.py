"""How flags, presets and a model directory's memory combine."""

import json

import pytest

from gradwire.compression.planning.choosing import Recommendation, params_of
from gradwire.errors import DataError, GradwireWarning, UsageError
from gradwire.jobs.spec import JobSpec, refuse_contradictions
from tests.jobs.commands import spec_of


def test_set_reaches_the_model_and_the_compression():
    assignments = {
        "learning_rate": "1e-3",
        "compress_ratio": "0.2",
        "memory_beta": "0.9",
        "steps": "7",
    }
    flat = spec_of(compressor="topk", set=assignments).flat()
    assert [flat[key] for key in assignments] == [0.001, 0.2, 0.9, 7]


def test_a_directory_remembers_and_flags_win(tmp_path):
    first = spec_of(compressor="topk", ratio=0.05, seed=3, precision="fp16", epochs=2)
    first.save(tmp_path)
    assert first.loss_scale == "dynamic"
    assert spec_of(JobSpec.load(tmp_path)) == first
    later = spec_of(JobSpec.load(tmp_path), steps=9, compressor="topk", loss_scale="none")
    assert (later.params["steps"], later.epochs, later.loss_scale) == (9, None, None)
    assert later.grace == first.grace
    refuse_contradictions(first, later, tmp_path)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"compressor": "none"}, r"compressor=topk \(not none\)"),
        ({"sync": "averaging"}, r"sync=sgd \(not averaging\)"),
        ({"seed": 1}, r"seed=0 \(not 1\)"),
        ({"set": {"activation_fn": "elu"}}, r"activation_fn=relu \(not elu\).*--init-from"),
    ],
)
def test_settings_that_contradict_a_checkpoint_are_refused(flags, message, tmp_path):
    saved = spec_of(compressor="topk")
    with pytest.raises(UsageError, match=message):
        refuse_contradictions(saved, spec_of(saved, **flags), tmp_path)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"set": {"learningrate": "1"}}, "Did you mean learning_rate"),
        ({"set": {"crop_size": "6.5"}}, "must be a whole number"),
        ({"set": {"apply_manual_loss_scaling": "maybe"}}, "true or false"),
        ({"compressor": "topk", "ratio": 2.0}, "compress_ratio is 2.0"),
        ({"sync": "gossip"}, "averaging"),
        ({"set": {"sync_every": "4"}}, "goes with --sync averaging or adaptive"),
        ({"sync": "averaging", "set": {"sync_every": "0"}}, "sync_every is 0"),
        ({"sync": "pair", "compressor": "topk"}, "--compressor none, or --sync averaging"),
        ({"sync": "adaptive", "compressor": "dgc"}, "compressor 'topk'"),
        ({"preset": "huge"}, "default, reference"),
    ],
)
def test_a_bad_value_is_quoted(flags, message):
    with pytest.raises(UsageError, match=message):
        spec_of(**flags)


def test_a_resumed_job_may_be_told_how_to_read_its_ratings(tmp_path):
    first = spec_of(model="ncf")
    later = spec_of(first, set={"date_order": "dmy", "encoding": "cp1252"})
    refuse_contradictions(first, later, tmp_path)
    assert later.params["date_order"] == "dmy"


def test_the_change_step_stays_where_the_first_run_put_it(tmp_path):
    first = spec_of(sync="adaptive", steps=40, set={"sync_alpha": "0.5"})
    first.save(tmp_path)
    longer = spec_of(JobSpec.load(tmp_path), sync="adaptive", steps=100, set={"sync_every": "4"})
    refuse_contradictions(first, longer, tmp_path)
    keys = ("sync", "sync_alpha", "sync_every", "sync_change_step")
    assert [longer.task().params[key] for key in keys] == ["adaptive", 0.5, 4, 20]
    moved = spec_of(first, set={"sync_change_step": "30"})
    with pytest.raises(UsageError, match=r"sync_change_step=20 \(not 30\)"):
        refuse_contradictions(first, moved, tmp_path)


def test_a_file_of_version_1_means_synchronous_sgd(tmp_path):
    spec_of().save(tmp_path)
    fields = json.loads((tmp_path / "settings.json").read_text())
    del fields["sync"], fields["sync_params"]
    (tmp_path / "settings.json").write_text(json.dumps({**fields, "version": 1}))
    assert JobSpec.load(tmp_path) == spec_of(sync="sgd")


def test_a_ratio_without_use_gets_a_warning():
    with pytest.warns(GradwireWarning, match="no effect with compressor fp16"):
        spec_of(compressor="fp16", ratio=0.1)


@pytest.mark.parametrize(
    "text, message",
    [("{", "cannot be read"), ("[]", "cannot be read"), (json.dumps({"version": 99}), "Upgrade")],
)
def test_a_settings_file_that_cannot_be_used_is_named(text, message, tmp_path):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(DataError, match=f"settings.json.*{message}"):
        JobSpec.load(tmp_path)


def test_auto_takes_the_same_flags_before_and_after_its_choice():
    chosen = spec_of(compressor="auto").with_choice(Recommendation(4, params_of(4, 2), "why"))
    for saved in (None, chosen):
        with pytest.raises(UsageError, match="chooses the communicator too"):
            spec_of(saved, compressor="auto", communicator="alltoall")
        with pytest.warns(GradwireWarning, match="--ratio has no effect"):
            last = spec_of(saved, compressor="auto", ratio=0.5)
    assert last == chosen
