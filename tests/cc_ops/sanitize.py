"""Runs the kernels under AddressSanitizer and UBSan, with the driver in sanitized/.

Run as `python -m tests.cc_ops.sanitize`. It needs a compiler, and no TensorFlow.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from gradwire.cc_ops import build
from gradwire.errors import SetupError

DRIVER = Path(__file__).with_name("sanitized")
FLAGS = [
    *build.FLAGS,
    "-O1",
    "-g1",
    "-pthread",
    "-D_GLIBCXX_ASSERTIONS",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]
# At a random address, the program can land where older AddressSanitizers keep their heap.
LINK_FLAGS = ["-no-pie", "-static-libasan", "-static-libubsan"]
# Each sparsifier, and each kind of coder.
STACKED = ["adapsparse+natural", "randomk+u8bit", "threshold+sketch"]
STACKED += ["topk+efsignsgd", "topk+fp16", "topk+qsgd"]


def registered_codecs():
    registry = (build.SOURCES / "codecs" / "registry.cc").read_text()
    return sorted(set(re.findall(r'name == "(\w+)"', registry))) + STACKED


def build_driver(program):
    units = [[str(path), *build.STRICT_FLAGS] for path in sorted(DRIVER.glob("*.cc"))]
    build.compile_and_link(units + build.kernel_units(), FLAGS, LINK_FLAGS, program)


def main():
    with tempfile.TemporaryDirectory() as workspace:
        program = Path(workspace) / "driver"
        try:
            build_driver(program)
        except SetupError as error:
            print(error, file=sys.stderr)
            return error.exit_code
        return 1 if subprocess.run([program, *registered_codecs()]).returncode else 0


if __name__ == "__main__":
    sys.exit(main())
