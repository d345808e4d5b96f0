"""Programs and commands that were written against a release still work.

Each `*/interface.json` is what interface.py printed for that release. It is never written again.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import CHECKOUT, TIMEOUT_SECONDS

RELEASES = sorted(Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(scope="module")
def today():
    command = [sys.executable, "-m", "tests.released.interface"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, timeout=TIMEOUT_SECONDS))


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def takes_every_call(old, new):
    """Positions and defaults are kept, and whatever is new has a default."""
    if old is None or new is None:
        return old is None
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


def test_names_and_parameters_are_kept(released, today):
    old, new = released["names"], today["names"]
    assert sorted(set(old) - set(new)) == []
    assert {name: new[name] for name in old if not takes_every_call(old[name], new[name])} == {}


def test_commands_flags_and_settings_are_kept(released, today):
    def words(interface):
        found = interface["command line"]
        return {f"{start} {word}" for start in found for word in found[start]}

    assert sorted(words(released) - words(today)) == []
