"""The examples, and the documentation's Python blocks, commands and links."""

import difflib
import re
import shlex

import pytest

from gradwire.cli import config, main
from gradwire.errors import UsageError
from tests.ranks import CHECKOUT, launch

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}

# One launch runs them all, each in a graph, a namespace and a folder of its own.
RUN_BLOCKS = """
import os, runpy, sys
import tensorflow.compat.v1 as tf
from gradwire.collectives import group, host, roles
from gradwire.pipelines.transport import distributor
from tests.shortcuts import small_unet

for path in sys.argv[1:]:
    os.chdir(os.path.dirname(path))
    with tf.Graph().as_default(), small_unet:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as leaving:
            assert not leaving.code
    if roles.current():
        for each in list(distributor._running):
            each.close()
        host.allgather_value(group.Group.of_all_ranks(), None)
        roles.release()
    print("ran", path)
"""


# A resize starts the whole script again, so tests/real/check_scripts.py runs that block.
RESIZING = [name for name, block in BLOCKS.items() if "resize_cluster" in block]


def run_the_documentation(ranks, tmp_path):
    """Two ranks run the blocks that start Horovod, and one rank the others."""
    paths = []
    for name, block in BLOCKS.items():
        if ("hvd.init()" in block) == (ranks == 2) and name not in RESIZING:
            (tmp_path / name).mkdir()
            paths.append(tmp_path / name / "example.py")
            paths[-1].write_text(block)
    (tmp_path / "run_blocks.py").write_text(RUN_BLOCKS)
    job = launch(tmp_path / "run_blocks.py", ranks, *paths, env={"PYTHONPATH": CHECKOUT})
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert job.stdout.count("ran /") == ranks * len(paths) > 0


def test_the_documentation_for_one_rank_runs(tmp_path):
    run_the_documentation(1, tmp_path)


def commands_in(text):
    """The arguments of each command, on a line of its own or in backquotes."""
    program = r"(?:python run\.py|gradwire)"
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    found = re.findall(rf"^(?:mpirun -np \d+ )?{program} (.*)", blocks, re.MULTILINE)
    found += re.findall(rf"`{program} ([^`]+)`", text) + re.findall(r"`(bench [^`]+)`", text)
    # A capital stands for any word.
    return [shlex.split(line, comments=True) for line in found if not line[0].isupper()]


def test_every_documented_command_parses(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setattr(config, "fill_in", lambda *_: None)
    for name in main.COMMANDS:
        monkeypatch.setitem(main.COMMANDS, name, main.COMMANDS[name]._replace(run=lambda _: 0))
    commands = [words for page in PAGES for words in commands_in(page.read_text())]
    assert len(commands) > 50
    for words in commands:
        own = ["examples/next_character.py" if word == "my_model.py" else word for word in words]
        assert main.main(own) == 0, words
    with pytest.raises(UsageError, match="unrecognized"):
        main._run(*commands_in("`gradwire evaluate --no-such-flag`"))


def anchors_of(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_resolves_and_the_readme_lists_every_page():
    broken, listed = [], {PAGES[0]}
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or anchor and anchor not in anchors_of(target):
                broken.append(f"{page.name}: {link}")
            if page == PAGES[0]:
                listed.add(target)
    assert broken == []
    assert listed >= set(PAGES)


def test_every_page_that_the_code_names_exists():
    folders = ("gradwire", "estimators", "pipelines", "models", "cc_ops", "examples")
    files = [path for folder in folders for path in (CHECKOUT / folder).rglob("*.[pch]*")]
    sources = [path.read_text() for path in files if path.suffix in (".py", ".cc", ".h")]
    named = {name for source in sources for name in re.findall(r"docs/\w+\.md", source)}
    assert "docs/tasks.md" in named
    assert {CHECKOUT / name for name in named} <= set(PAGES)


def test_the_mnist_example_gains_a_preprocessor_in_about_ten_lines():
    plain, script = (
        CHECKOUT / "examples" / f"mnist_{name}.py"
        for name in ("monitored_session", "preprocessing_ranks")
    )
    code = [path.read_text().split('"""', 2)[2].splitlines() for path in (plain, script)]
    assert sum(line.startswith("+ ") for line in difflib.ndiff(*code)) <= 12
