"""Legal file names that something might read as a pattern, a format, a flag or a command."""

import os
import random

PIECES = (
    *("[lr=0.1]", "[", "]", "[!a]", "*", "?", "%s", "%d", "%", " ", "'", '"', "\\", ":", "file:"),
    *("{}", "{0}", "é", "実験", os.fsdecode(b"\xff"), "#", "$HOME", "; ", "\n", "@3", "-7", ","),
)
STARTS = ("-", "~", "--", ".", " ", "")


def awkward_names(count, seed=0):
    """Names that together hold every piece, and from six on every start."""
    pieces = random.Random(seed).sample(PIECES, len(PIECES))
    return [STARTS[n % len(STARTS)] + "x".join(pieces[n::count]) + "z" for n in range(count)]
