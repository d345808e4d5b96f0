"""Compiles the ops once for each version of their source and of TensorFlow.

Run as `python -m gradwire.cc_ops.build`. Finding a finished build imports no TensorFlow, needs no
compiler and writes nothing.
"""

import argparse
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence

from gradwire.errors import SetupError, tell
from gradwire.files import atomic_write, file_lock, file_sha256, gradwire_home, write_text
from gradwire.stack.onednn import onednn_prefix

SOURCES = Path(__file__).resolve().parent

# TensorFlow 1.15 loads C++14 only. Fused multiply-adds would round differently in each build.
FLAGS = ["-std=c++14", "-O2", "-fPIC", "-DNDEBUG", "-ffp-contract=off", "-fvisibility=hidden"]
STRICT_FLAGS = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]

_AVX2 = ["-mavx2", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# The linker keeps the first copy of a shared inline function, so the plainest build comes first.
INSTRUCTION_SETS: Dict[str, List[str]] = {"portable": [], "avx2": _AVX2, "avx512": _AVX512}

# Keeps our copies of standard templates, some of which use AVX, from serving other libraries.
_EXPORTS = "{ global: gradwire_*; local: *; };"

# While it is imported, TensorFlow swaps its own modules, which a second thread must not see.
_IMPORTING = threading.Lock()


class Library(NamedTuple):
    """One shared object."""

    name: str
    announcement: str
    made_of: Sequence[str]
    """Patterns for the files on which it depends."""
    units: Sequence[Sequence[str]]
    """The compiler's arguments for each object, in link order."""
    link_flags: Sequence[str] = ()
    uses_tensorflow: bool = True


def compression_library() -> Library:
    ops = [[*_as_one_unit(sorted(SOURCES.glob("ops/*.cc"))), "-ftree-vectorize"]]
    made_of = ["codecs/*", "kernels/*", "ops/*"]
    return Library("gradwire_ops", "ops (once; under a minute)", made_of, ops + kernel_units())


def onednn_library() -> Optional[Library]:
    """None where the stack has no oneDNN."""
    prefix = onednn_prefix()
    if prefix is None:
        return None
    # TensorFlow's own wheel needs AVX. What needs more is chosen at run time, and links last.
    flags = [f"-isystem{prefix / 'include'}", "-mavx", "-fno-trapping-math", "-fno-math-errno"]
    routines, winograd = SOURCES / "fusion" / "routines.cc", SOURCES / "onednn" / "winograd.cc"
    units = [
        [*_as_one_unit(sorted(set(SOURCES.glob("fusion/*.cc")) - {routines})), *flags],
        [*_as_one_unit(sorted(set(SOURCES.glob("onednn/*.cc")) - {winograd})), *flags, "-O3"],
        [str(routines), *flags, "-O3", "-mavx2"],
        *(
            [str(winograd), *flags, "-O3", *own, "-mfma", "-ffp-contract=fast"]
            for own in (_AVX2, _AVX512)
        ),
    ]
    return Library(
        "gradwire_onednn",
        "faster kernels (once)",
        ["fusion/*", "onednn/*", "kernels/*.h", "ops/op_support.h"],
        units,
        [str(prefix / "lib" / "libdnnl.so"), f"-Wl,-rpath,{prefix / 'lib'}"],
    )


def loopback_library() -> Library:
    units = [[str(SOURCES / "preload" / "loopback.cc")]]
    flags = ["-shared", "-Wl,--as-needed"]
    return Library("gradwire_loopback", "launcher (once)", ["preload/*"], units, flags, False)


def _as_one_unit(paths: Sequence[Path]) -> List[str]:
    """TensorFlow's headers take longer to read than any of our files, so they are read once."""
    *others, last = paths
    return [str(last), *(f"-include{path.relative_to(SOURCES)}" for path in others)]


def ensure_built(library: Optional[Library] = None) -> Path:
    """Returns the file, building it if it is missing, out of date or damaged."""
    library = library or compression_library()
    path = gradwire_home() / "ops" / _build_id(library) / f"{library.name}.so"
    if _is_whole(path):
        return path
    try:
        with file_lock(path.with_name("lock")):
            if not _is_whole(path):
                tell(f"Compiling gradwire's {library.announcement}")
                _build(library, path)
    except OSError as error:
        raise SetupError(
            f"Cannot build gradwire's ops in {path.parent}: {error.strerror or error}. "
            "Set GRADWIRE_HOME to a folder that is writable and has room."
        ) from None
    return path


def compiler() -> List[str]:
    """$CXX, or else the compiler that came with this Python, or else the system's."""
    if os.environ.get("CXX"):
        candidates = [shlex.split(os.environ["CXX"])]
    else:
        beside_python = Path(sys.executable).with_name("x86_64-conda-linux-gnu-c++")
        candidates = [[str(beside_python)], ["g++"], ["c++"]]
    for candidate in candidates:
        if candidate and shutil.which(candidate[0]):
            return candidate
    tried = ", ".join(" ".join(candidate) for candidate in candidates)
    raise SetupError(
        f"gradwire's ops need a C++ compiler, and none was found (tried {tried}). "
        "Install g++, or set CXX to one."
    )


def kernel_units() -> List[List[str]]:
    """The compiler's arguments for each object that needs no TensorFlow, in link order."""
    registry = str(SOURCES / "codecs" / "registry.cc")
    return [[str(path), "-ftree-vectorize"] for path in sorted(SOURCES.glob("kernels/*.cc"))] + [
        [registry, f"-DGRADWIRE_ISA={name}", *flags] for name, flags in INSTRUCTION_SETS.items()
    ]


def compile_and_link(
    units: Sequence[Sequence[str]], flags: Sequence[str], link_flags: Sequence[str], output: Path
) -> None:
    """Compiles the units side by side, with their objects next to `output`."""
    command = [*compiler(), f"-I{SOURCES}", *flags]
    objects = [str(output.with_name(f"{number}.o")) for number in range(len(units))]
    commands = [[*command, "-c", *unit, "-o", path] for unit, path in zip(units, objects)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_run, commands))
    _run([*command, *objects, *link_flags, "-o", str(output)])


def _run(command: Sequence[str]) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        output = result.stdout.decode(errors="replace").splitlines()
        raise SetupError(
            f"Compiling gradwire's ops failed: {command[0]} exited with {result.returncode}.\n"
            + "\n".join(output[-30:])
        )


def _tensorflow_library() -> Path:
    """The file that the ops link against, found without the seconds that an import takes."""
    for package in ("tensorflow_core", "tensorflow"):
        module = sys.modules.get(package)
        spec = None if module else importlib.util.find_spec(package)
        origin = spec.origin if spec else getattr(module, "__file__", None)
        library = Path(origin or "").parent / "libtensorflow_framework.so.1"
        if origin and library.exists():
            return library
    raise SetupError(
        f"{sys.executable} has no TensorFlow 1.15 to build gradwire's ops against. "
        "`gradwire setup` installs one."
    )


def _build_id(library: Library) -> str:
    flags = FLAGS, [unit[1:] for unit in library.units], library.link_flags, _EXPORTS
    digest = hashlib.sha256(repr(flags).encode())
    for path in sorted(path for pattern in library.made_of for path in SOURCES.glob(pattern)):
        if path.suffix in (".cc", ".h"):
            digest.update(path.name.encode() + path.read_bytes())
    if library.uses_tensorflow:
        tensorflow = _tensorflow_library().resolve()
        digest.update(os.fsencode(tensorflow) + str(tensorflow.stat().st_size).encode())
    return digest.hexdigest()[:16]


def _is_whole(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == file_sha256(library).encode()
    except OSError:
        return False


def _build(library: Library, path: Path) -> None:
    workspace = path.with_name("objects")
    shutil.rmtree(workspace, ignore_errors=True)  # Left by a build that was killed.
    workspace.mkdir()
    try:
        built = _build_in(library, workspace, [])
        with atomic_write(path) as handle:
            handle.write(built.read_bytes())
        write_text(path.with_suffix(".sha256"), file_sha256(path))
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _build_in(library: Library, workspace: Path, extra_flags: Sequence[str]) -> Path:
    output = workspace / f"{library.name}.so"
    if not library.uses_tensorflow:
        compile_and_link(library.units, [*FLAGS, *extra_flags], library.link_flags, output)
        return output
    compiler()  # A missing one is reported before the slow import.
    with _IMPORTING:
        import tensorflow as tf

    # As system headers, TensorFlow's are exempt from our warnings.
    tensorflow_flags = [
        "-isystem" + flag[2:] if flag.startswith("-I") else flag
        for flag in tf.sysconfig.get_compile_flags()
    ]
    exports = workspace / "exports.map"
    exports.write_text(_EXPORTS)
    link_flags = ["-shared", f"-Wl,--version-script={exports}", *tf.sysconfig.get_link_flags()]
    compile_and_link(
        library.units,
        [*FLAGS, *tensorflow_flags, *extra_flags],
        [*link_flags, *library.link_flags],
        output,
    )
    return output


def _make(library: Library, only_checks: bool) -> str:
    if not only_checks:
        return str(ensure_built(library))
    with tempfile.TemporaryDirectory() as workspace:
        _build_in(library, Path(workspace), STRICT_FLAGS)
    return f"{library.name} compiles without a warning"


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile gradwire's ops.")
    parser.add_argument(
        "--strict", action="store_true", help="only check that they compile without a warning"
    )
    strict = parser.parse_args().strict
    # `ensure_stack` reads the last one's path.
    libraries = filter(None, [compression_library(), onednn_library(), loopback_library()])
    try:
        # Each has one long unit, which alone would leave the other cores idle.
        with ThreadPoolExecutor() as pool:
            for line in pool.map(lambda each: _make(each, strict), libraries):
                print(line)
    except SetupError as error:
        tell(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
