"""Runs the kernels under AddressSanitizer and UBSan.

Run as `python -m tests.cc_ops.sanitize [codecs] [convolutions] [ops]`. The first two have drivers
in sanitized/. The last runs the kernels of cc_ops/fusion and cc_ops/onednn in TensorFlow.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from gradwire.cc_ops import build, kernel_choice
from gradwire.errors import SetupError
from gradwire.stack.onednn import onednn_prefix

DRIVER = Path(__file__).with_name("sanitized")
SANITIZING = [
    "-O1",
    "-g1",
    "-pthread",
    "-D_GLIBCXX_ASSERTIONS",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]
FLAGS = [*build.FLAGS, *SANITIZING]
# At a random address, the program can land where older AddressSanitizers keep their heap.
LINK_FLAGS = ["-no-pie", "-static-libasan", "-static-libubsan"]
# Each sparsifier, and each kind of coder.
STACKED = ["adapsparse+natural", "randomk+u8bit", "threshold+sketch"]
STACKED += ["topk+efsignsgd", "topk+fp16", "topk+qsgd", "topk+terngrad"]


def registered_codecs():
    registry = (build.SOURCES / "codecs" / "registry.cc").read_text()
    return sorted(set(re.findall(r'name == "(\w+)"', registry))) + STACKED


def check_codecs(program):
    units = [[str(path), *build.STRICT_FLAGS] for path in sorted(DRIVER.glob("*.cc"))]
    build.compile_and_link(units + build.kernel_units(), FLAGS, LINK_FLAGS, program)
    subprocess.run([program, *registered_codecs()], check=True)


def check_convolutions(program):
    library = sanitized_onednn()
    flags = [f"-isystem{onednn_prefix() / 'include'}", "-mavx"]
    sources = [build.SOURCES / "onednn" / name for name in ("convolution.cc", "products.cc")]
    sources.append(DRIVER / "onednn" / "convolutions.cc")
    units = [*([str(path), *flags] for path in sources), *library.units[-2:]]
    # oneDNN needs a newer glibc than the one that the stack's compiler links against.
    link_flags = [*LINK_FLAGS, *library.link_flags, "-Wl,--allow-shlib-undefined"]
    build.compile_and_link(units, FLAGS, link_flags, program)
    for first, instructions in [(0, "ALL"), (10_000, "AVX2"), (20_000, "AVX")]:
        environ = {**os.environ, "ONEDNN_MAX_CPU_ISA": instructions}
        subprocess.run([program, str(first), "300"], env=environ, check=True)


def check_ops(program):
    """In a Python of our own making, since the sanitizers must be there from its start."""
    build.ensure_built(sanitized_onednn())
    libraries = Path(sys.base_prefix, "lib")
    flags = ["-no-pie", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lpython3.7m"]
    build.compile_and_link([[str(DRIVER / "onednn" / "python.cc")]], FLAGS, flags, program)
    # Neither Python nor TensorFlow frees everything, or pairs each new with its delete.
    options = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0"
    environ = {**os.environ, "PYTHONHOME": sys.base_prefix, "ASAN_OPTIONS": options}
    fuzz = "from tests.cc_ops.sanitize import fuzz_ops; fuzz_ops()"
    subprocess.run([program, "-c", fuzz], env=environ, check=True)


def sanitized_onednn():
    library = build.onednn_library()
    # TensorFlow's library has no type information for some of its classes.
    flags = [*SANITIZING, "-fno-sanitize=vptr"]
    return library._replace(
        units=[[*unit, *flags] for unit in library.units], link_flags=[*library.link_flags, *flags]
    )


def fuzz_ops():
    from tests.cc_ops import fuzzing

    library = sanitized_onednn()
    with mock.patch.object(build, "onednn_library", lambda: library):
        kernel_choice.use_kernels()
    for family in fuzzing.FAMILIES:
        cases = 40 if family is fuzzing.convolutions else 300
        fuzzing.check(family, cases)
        # For the kernels that only gradwire's own networks get. Other tests have their values.
        fuzzing.results(family, "onednn", cases, is_built_in=True)
        print(f"ops, {family.__name__}: {cases} cases", flush=True)
    for seed in range(100, 200):
        fuzzing.check_graph(seed)
    print("ops, random graphs: 100 cases", flush=True)


CHECKS = {"codecs": check_codecs, "convolutions": check_convolutions, "ops": check_ops}


def main():
    names = sys.argv[1:] or list(CHECKS)
    for name in names:
        if name != "codecs" and onednn_prefix() is None:
            print(f"{name}: not checked, since this stack has no oneDNN")
            continue
        with tempfile.TemporaryDirectory() as workspace:
            try:
                CHECKS[name](Path(workspace) / "driver")
            except (SetupError, subprocess.CalledProcessError) as error:
                print(error, file=sys.stderr)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
