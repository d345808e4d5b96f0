"""Settings are declared without TensorFlow, and agree with the code that implements them."""

import sys

import pytest

from gradwire.compression import catalog, params
from gradwire.errors import UsageError
from gradwire.estimators.catalog import declared_by
from gradwire.estimators.classifier import model_fn as classifier
from gradwire.estimators.unet import model_fn as unet
from gradwire.jobs import misspellings
from gradwire.jobs.comparison import Row
from gradwire.jobs.request import JobFlags
from gradwire.models.normalization import NORMALIZATIONS, Z_SCORE
from gradwire.pipelines.classification.preprocessing import PREPROCESSINGS
from gradwire.pipelines.ratings.layout import SEPARATORS
from tests.jobs.commands import spec_of
from tests.ranks import run_cli


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--set learningrate=1", "Did you mean learning_rate"),
        ("--model ncf --set dropout=1", "dropout is 1.0; it must be at least 0 and below 1"),
        ("--model flow --preset smal", "Choose from default, small, reference"),
        ("--model mnist --set optimizer=adagrad", "one of adam, momentum, rmsprop"),
        ("--compressor topk+qsgd --set quantum=3", "Did you mean quantum_num"),
        ("compare --set crop_size=big", "must be a whole number"),
    ],
)
def test_a_wrong_setting_is_refused_without_any_stack(flags, complaint, tmp_path):
    bare = {"python": (sys.executable, "-S"), "env": {"GRADWIRE_HOME": tmp_path}, "cwd": tmp_path}
    result = run_cli(*flags.split(), **bare)
    assert result.returncode == 2 and complaint in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "model, name, implemented",
    [
        ("unet", "unet_variant", unet.ALL_VARIANTS),
        ("unet", "activation_fn", unet.ACTIVATIONS),
        ("unet", "weight_init_method", unet.INITIALIZERS),
        ("unet", "loss_fn_name", unet.LOSSES),
        ("unet", "optimizer", unet.OPTIMIZERS),
        ("unet", "input_normalization", [*NORMALIZATIONS, Z_SCORE]),
        ("mnist", "optimizer", classifier.OPTIMIZERS),
        ("mnist", "loss", classifier.LOSSES),
        ("mnist", "preprocessing", PREPROCESSINGS),
        ("ncf", "separator", ["auto", *SEPARATORS]),
    ],
)
def test_a_setting_offers_the_choices_that_are_implemented(model, name, implemented):
    assert set(declared_by(model)[0][name].one_of) == set(implemented)


def test_the_catalog_names_the_settings_of_each_part():
    for table in (catalog.COMPRESSORS, catalog.MEMORIES, catalog.COMMUNICATORS):
        for entry in table.values():
            keys = set(params._arguments(entry.load())) - set(params._NOT_SETTINGS)
            assert set(entry.settings) == keys, entry.class_name


def test_a_command_without_a_folder_reads_no_settings_from_the_working_one(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="Did you mean learning_rate"):
        misspellings.refuse(JobFlags("mnist", set={"learningrate": "0.1"}), "")


def test_an_empty_preset_is_the_default_one_and_a_row_takes_any_case():
    assert spec_of(preset="").preset == "default"
    assert Row.parse("topk@preset=Reference").applied_to(JobFlags()).preset == "reference"
