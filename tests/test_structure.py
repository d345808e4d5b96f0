"""Rules on the source as a whole: no import cycle, and private names and patches in compat.py."""

import ast
import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from tests.ranks import CHECKOUT

COMPAT = "gradwire.compat"
STACK = re.compile(r"(tensorflow\w*|horovod)\b")
UNEXPORTED = re.compile(r"tensorflow(_\w+|\.python|\.core)\b|.*\._")
STACK_WALKERS = {"currentframe", "_getframe", "f_back", "f_locals"}
# The standard library's: those of NamedTuple, os and argparse.
STANDARD = {"_asdict", "_field_defaults", "_fields", "_replace", "_exit", "_option_string_actions"}


@pytest.fixture(scope="module")
def product():
    """Each module's tree by its name. That of a package ends in `__init__`."""
    return {
        ".".join(path.relative_to(CHECKOUT).with_suffix("").parts): ast.parse(path.read_bytes())
        for package in ("gradwire", "grace_dl")
        for folder, _, _ in os.walk(CHECKOUT / package, followlinks=True)
        for path in Path(folder).glob("*.py")
    }


def parsed(sources):
    return {name: ast.parse(text) for name, text in sources.items()}


def imports(module, tree):
    """(dotted name, local name) of all that it imports, also in functions and for types alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((one.name, one.asname or one.name.split(".")[0]) for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = module.split(".")[: -node.level] + ([node.module] if node.module else [])
            for one in node.names:
                yield ".".join([*origin, one.name]), one.asname or one.name


def cycles(trees):
    """The sets of modules or folders, side by side in one package, that import each other."""
    edges = set()
    for module, tree in trees.items():
        for name, _ in imports(module, tree):
            parent = name.rpartition(".")[0]
            homes = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
            target = next((home for home in homes if home in trees), module)
            ours, theirs = module.split("."), target.split(".")
            depth = len(os.path.commonprefix([ours, theirs])) + 1
            edges.add((".".join(ours[:depth]), ".".join(theirs[:depth])))
    nodes = np.unique(list(edges))
    matrix = [[(source, target) in edges for target in nodes] for source in nodes]
    count, labels = connected_components(np.array(matrix), connection="strong")
    groups = [nodes[labels == label].tolist() for label in range(count)]
    return [group for group in groups if len(group) > 1]


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in STANDARD


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if getattr(node.value, "id", "") == "self" else []


def attribute_uses(tree):
    """(line, the object's expression, attribute, whether it is set), by a dot or by a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.value, node.attr, isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", getattr(node.func, "id", "")
        ):
            name = getattr(node.args[1], "s", "")
            yield node.lineno, node.args[0], name, node.func.id == "setattr"


def root_of(expression):
    while isinstance(expression, ast.Attribute):
        expression = expression.value
    return getattr(expression, "id", None)


def outside_compat(trees):
    """Unexported modules, private attributes that are not gradwire's, patches and stack walks."""
    others = {module: tree for module, tree in trees.items() if module != COMPAT}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    # Where both have a private name, only the module that defines it can mean gradwire's.
    theirs = {use[2] for use in attribute_uses(trees[COMPAT]) if root_of(use[1]) != "self"}
    theirs -= {node.name for node in ast.walk(trees[COMPAT]) if isinstance(node, ast.FunctionDef)}
    for module, tree in others.items():
        of_stack = [pair for pair in imports(module, tree) if STACK.match(pair[0])]
        yield from (f"{module} imports {name}" for name, _ in of_stack if UNEXPORTED.match(name))
        known = (ours - theirs) | set(defined_names(tree))
        for line, owner, name, is_set in attribute_uses(tree):
            if is_set and root_of(owner) in {local for _, local in of_stack}:
                yield f"{module}:{line} patches {name}"
            elif name in STACK_WALKERS or (is_private(name) and name not in known):
                yield f"{module}:{line} uses {name}"


def test_no_modules_or_folders_import_each_other(product):
    assert {"gradwire.pipelines.pipeline", "gradwire.compression.engine.fused"} <= set(product)
    assert cycles(product) == []


@pytest.mark.parametrize(
    "sources, cycle",
    [
        ({"p.a": "import p.b", "p.b": "from p import c", "p.c": "from p.a import x"}, "a b c"),
        ({"p.a": "from . import b", "p.b": "def f():\n from .a import x"}, "a b"),
        ({"p.__init__": "from p.a import x", "p.a": "from p import y"}, "__init__ a"),
        ({"p.a.x": "import p.b.x", "p.b.x": "", "p.b.y": "import p.a.y", "p.a.y": ""}, "a b"),
    ],
)
def test_a_cycle_is_found(sources, cycle):
    assert cycles(parsed(sources)) == [[f"p.{name}" for name in cycle.split()]]


def test_private_names_and_patches_are_in_compat_alone(product):
    assert list(outside_compat(product)) == []


@pytest.mark.parametrize(
    "source, finding",
    [
        ("from tensorflow.python.framework import ops", "imports tensorflow.python.framework.ops"),
        ("from horovod.tensorflow import _allreduce", "imports horovod.tensorflow._allreduce"),
        ("op._set_device(device)", "uses _set_device"),
        ("getattr(graph, '_functions')", "uses _functions"),
        ("session._closed", "uses _closed"),
        ("import tensorflow as tf; tf.estimator.Estimator.train = train", "patches train"),
        ("import horovod.tensorflow as hvd; setattr(hvd, 'size', size)", "patches size"),
        ("inspect.currentframe()", "uses currentframe"),
    ],
)
def test_a_private_name_or_a_patch_is_found(source, finding):
    sources = {COMPAT: "session._closed", "p.a": "self._closed = True", "p.b": source}
    (found,) = outside_compat(parsed(sources))
    assert found.startswith("p.b") and found.endswith(finding)
