"""How flags, presets and a model directory's memory combine."""

import json

import pytest

from gradwire.errors import DataError, GradwireWarning, UsageError
from gradwire.estimators import settings


def resolve(saved=None, **flags):
    return settings.resolve(flags, saved)


def test_set_reaches_the_model_and_the_compression():
    assignments = {
        "learning_rate": "1e-3",
        "compress_ratio": "0.2",
        "memory_beta": "0.9",
        "steps": "7",
    }
    flat = resolve(compressor="topk", set=assignments).flat()
    assert [flat[key] for key in assignments] == [0.001, 0.2, 0.9, 7]


def test_a_directory_remembers_and_flags_win(tmp_path):
    first = resolve(compressor="topk", ratio=0.05, seed=3, precision="fp16", epochs=2)
    first.save(tmp_path)
    assert first.loss_scale == "dynamic"
    assert resolve(settings.load(tmp_path)) == first
    later = resolve(settings.load(tmp_path), steps=9, compressor="topk", loss_scale="none")
    assert (later.params["steps"], later.epochs, later.loss_scale) == (9, None, None)
    assert later.grace == first.grace
    settings.refuse_contradictions(first, later, tmp_path)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"compressor": "none"}, r"compressor=topk \(not none\)"),
        ({"seed": 1}, r"seed=0 \(not 1\)"),
        ({"set": {"activation_fn": "elu"}}, r"activation_fn=relu \(not elu\).*--init-from"),
    ],
)
def test_settings_that_contradict_a_checkpoint_are_refused(flags, message, tmp_path):
    saved = resolve(compressor="topk")
    with pytest.raises(UsageError, match=message):
        settings.refuse_contradictions(saved, resolve(saved, **flags), tmp_path)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"set": {"learningrate": "1"}}, "Did you mean learning_rate"),
        ({"set": {"crop_size": "6.5"}}, "must be a whole number"),
        ({"set": {"apply_manual_loss_scaling": "maybe"}}, "true or false"),
        ({"compressor": "topk", "ratio": 2.0}, "compress_ratio is 2.0"),
        ({"preset": "huge"}, "default, reference"),
    ],
)
def test_a_bad_value_is_quoted(flags, message):
    with pytest.raises(UsageError, match=message):
        resolve(**flags)


def test_a_ratio_without_use_gets_a_warning():
    with pytest.warns(GradwireWarning, match="no effect with compressor fp16"):
        resolve(compressor="fp16", ratio=0.1)


@pytest.mark.parametrize(
    "text, message",
    [("{", "cannot be read"), ("[]", "cannot be read"), (json.dumps({"version": 2}), "Upgrade")],
)
def test_a_settings_file_that_cannot_be_used_is_named(text, message, tmp_path):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(DataError, match=f"settings.json.*{message}"):
        settings.load(tmp_path)
