"""A set-up of three quick steps: `small_setup.py FOLDER COMMAND`, where COMMAND is the second."""

import os
import sys
from pathlib import Path

from gradwire.errors import SetupError
from gradwire.stack.installation import Installation, InstallStage

folder, command = Path(sys.argv[1]), sys.argv[2]


def step(title, then="true", **options):
    script = f"echo {title} >> ../runs; {then}"
    return InstallStage(title, [["sh", "-c", script]], os.environ, **options)


steps = [
    step("first", needs_bytes=int(os.environ.get("NEEDS_BYTES", "0"))),
    step("second", command, clears=[folder / "half"]),
    step("third"),
]
try:
    Installation(folder, steps).complete("Setting up.")
except SetupError as error:
    sys.exit(str(error))
