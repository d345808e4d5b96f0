"""Programs and commands that follow the documentation still work.

interface.json lists the names, flags and settings that a release's docs and examples have shown,
with each function's parameters up to the last one shown. All else may change.
GRACE's import paths are checked by tests/frontends/grace_script.py.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

from gradwire.cli.main import main
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve

PROMISED = json.loads(Path(__file__).with_name("interface.json").read_text())


def found(path):
    parent, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(parent), name)
    except (ImportError, AttributeError):
        owner = found(parent) if "." in parent else None
        return getattr(owner, name) if inspect.isclass(owner) else importlib.import_module(path)


def parameters(function):
    """Each as "name", "name=default", "*name" or "**name", with a "*" before keyword-only ones."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        word = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        if each.default is not each.empty:
            is_plain = isinstance(each.default, (type(None), bool, int, float, str))
            word += f"={each.default!r}" if is_plain else "=..."
        words.append(word)
    return words


def takes_every_call(old, new):
    """Positions and defaults are kept, and whatever is new has a default."""
    positional = next((place for place, word in enumerate(old) if word[0] == "*"), len(old))
    has_places = [word.partition("=")[0] for word in new[:positional]] == [
        word.partition("=")[0] for word in old[:positional]
    ]
    optional = {word.partition("=")[0] for word in new if "=" in word}
    is_kept = all(word in new or word in optional or word == "*" for word in old)
    return has_places and is_kept and all(w in old or "=" in w or w[0] == "*" for w in new)


@pytest.mark.parametrize(
    "new, works",
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * c=2 **more", True),
        ("a d=3 b=1 * c=2", False),
        ("a b=5 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_comparison_of_parameters(new, works):
    assert takes_every_call(["a", "b=1", "*", "c=2"], new.split()) == works


def test_names_and_parameters_are_kept():
    changed = {}
    for path, old in PROMISED["names"].items():
        value = found(path)
        if old is not None and not takes_every_call(old, parameters(value)):
            changed[path] = parameters(value)
    assert changed == {}


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_flags_and_their_choices_are_kept(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = set()
    for usage in re.findall(r"^  (-\S.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE):
        spellings = re.findall(r"(?:^|, )(--?[a-z][\w-]*)", usage)
        choices = [one for listed in re.findall(r"{(.*?)}", usage) for one in listed.split(",")]
        words.update(spellings, (f"{spellings[0]} {choice}" for choice in choices))
    assert set(PROMISED["flags"][command]) - words == set()


@pytest.mark.parametrize("model_and_preset", PROMISED["settings"])
def test_settings_are_kept(model_and_preset):
    model, preset = model_and_preset.split()
    params = resolve(JobFlags(model, preset=preset)).params
    assert set(PROMISED["settings"][model_and_preset]) - set(params) == set()
