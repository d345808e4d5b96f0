"""Adapts a launch to several hosts, and checks each of them before mpirun goes there."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from typing import Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

from gradwire.errors import SetupError
from gradwire.files import gradwire_home, user_path
from gradwire.launcher import inspection
from gradwire.launcher.hosts import Host
from gradwire.launcher.mpirun import Launch
from gradwire.launcher.network import HOST_ONLY_INTERFACES, addresses_on
from gradwire.runtime.environment import apply_defaults
from gradwire.runtime.processes import signal_on_parent_death
from gradwire.stack import Stack
from gradwire.stack.packages import distributions_in

_AGENT = "OMPI_MCA_plm_rsh_agent"
_SSH = "ssh -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=5"
_ANSWER_SECONDS = 25

# What remote ranks get of the launcher's environment, besides the OMPI_ variables that mpirun
# takes along. The rest, such as HOME and CUDA_VISIBLE_DEVICES, describes one host.
_FORWARDED = re.compile(
    r"(GRADWIRE|HOROVOD|KUNGFU|TF|NCCL|UCX|OMP|MKL|KMP|MALLOC|LC)_.*"
    r"|PYTHON.*|PATH|LD_LIBRARY_PATH|GLIBC_TUNABLES|LANG"
)

# What the stack's programs need to find their libraries and gradwire.
_TO_BOOT = ("PYTHONPATH", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH")


def spread(launch: Launch, stack: Stack, hosts: Sequence[Host], interface: Optional[str]) -> Launch:
    environ = {**launch.environ, "GRADWIRE_HOME": os.path.abspath(gradwire_home())}
    with_paths = ["env", *(f"{name}={environ[name]}" for name in _TO_BOOT if name in environ)]
    defaults = {
        "OMPI_MCA_plm": "rsh",
        _AGENT: _SSH,
        # Otherwise the hosts would have to log in to each other too.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "OMPI_MCA_orte_launch_agent": _quoted([*with_paths, *stack.shielded(_orted(stack))]),
        # The faster mechanism needs ptrace, which containers usually forbid.
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        **interface_settings(interface, environ),
    }
    apply_defaults(environ, defaults)
    # Given a full path or a prefix, mpirun puts its own libraries on LD_LIBRARY_PATH, where the
    # stack's OpenSSL keeps the system's ssh from starting. PATH leads to the same mpirun.
    mpirun = [os.path.basename(launch.mpirun[0]), "--noprefix"]
    return launch._replace(
        mpirun=[*mpirun, "--host", ",".join(f"{name}:{slots}" for name, slots in hosts)],
        keeper=[*with_paths, *launch.keeper],
        environ=environ,
        addresses=addresses_on(interface),
    )


def interface_settings(interface: Optional[str], environ: Mapping[str, str]) -> Dict[str, str]:
    """Chooses the network of Open MPI's two TCP layers, where the user has not."""
    settings = {}
    for layer, also_excluded in (("oob", ()), ("btl", ("127.0.0.1/8", "sppp"))):
        prefix = f"OMPI_MCA_{layer}_tcp_if_"
        if prefix + "include" in environ or prefix + "exclude" in environ:
            continue
        if interface:
            settings[prefix + "include"] = interface
        else:
            settings[prefix + "exclude"] = ",".join([*also_excluded, *HOST_ONLY_INTERFACES])
    return settings


def forwarded(environ: Mapping[str, str]) -> Dict[str, str]:
    return {name: value for name, value in environ.items() if _FORWARDED.fullmatch(name)}


def prepare_hosts(
    names: Sequence[str], launch: Launch, stack: Stack, wants: inspection.Wants
) -> None:
    """Raises SetupError unless each host can run the job. Builds the ops where they are missing."""
    running = functools.partial(_running, launch, stack)
    set_up = f"Run `GRADWIRE_HOME={launch.environ['GRADWIRE_HOME']} gradwire setup` there."
    for_stack = set_up if stack.is_private else "Install the same stack there, at the same path."
    needs = {
        stack.command([])[-1]: "Put this version of gradwire there, at the same path.",
        str(stack.python): for_stack,
        _orted(stack): for_stack,
    }
    script = "".join(
        f"test -e {shlex.quote(path)} || "
        f"{{ echo {shlex.quote(f'{inspection.ANSWER}It lacks {path}. {remedy}')}; exit; }}\n"
        for path, remedy in needs.items()
    )
    script += running("-m", inspection.__name__, json.dumps(wants))
    _require_of_each(names, script, launch.environ, _ANSWER_SECONDS)
    build = running("-m", "gradwire.cc_ops.build")
    for name, code, said in _on_each(names, build, launch.environ, None):
        if code != 0:
            raise SetupError(f"{said}The ops could not be built on host {name}. {set_up}")


def install_packages(names: Sequence[str], launch: Launch, stack: Stack, requirements: str) -> None:
    """Has each host install what `stack` has from `requirements`, or raises SetupError."""
    assert stack.packages is not None
    file = os.path.abspath(user_path(requirements))
    packages = inspection.Packages(file, str(stack.packages), distributions_in(stack.packages))
    program = ("-m", inspection.__name__, inspection.INSTALL, json.dumps(packages))
    script = f"cd {shlex.quote(os.getcwd())} && {_running(launch, stack, *program)}"
    _require_of_each(names, script, launch.environ, None)


def _running(launch: Launch, stack: Stack, *python_args: str) -> str:
    variables = [f"{name}={value}" for name, value in forwarded(launch.environ).items()]
    return f"exec {_quoted(['env', *variables, *stack.command(python_args)])} </dev/null\n"


def _require_of_each(
    names: Sequence[str], script: str, environ: Mapping[str, str], seconds: Optional[float]
) -> None:
    """`script` ends in one of `inspection`'s answers."""
    for name, code, said in _on_each(names, script, environ, seconds):
        _, has_answered, fault = said.rpartition(inspection.ANSWER)
        if not has_answered:
            raise SetupError(_unreachable(name, code, said, environ))
        if fault.strip():
            raise SetupError(f"Host {name} cannot run the job. {fault.splitlines()[0]}")


def _unreachable(name: str, code: Optional[int], said: str, environ: Mapping[str, str]) -> str:
    last_words = said.strip().splitlines()[-1:] or [f"exit code {code}"]
    cause = f"no answer within {_ANSWER_SECONDS} s" if code is None else last_words[0].rstrip(".")
    if "Traceback" in said or "No module named" in said:
        return f"Host {name} cannot run gradwire: {cause}. Give it this version and its stack."
    return (
        f"Host {name} cannot be reached: {cause}. "
        f"`{_quoted([*_agent(environ), name, 'true'])}` must work, and ask for no password."
    )


def _on_each(
    names: Sequence[str], script: str, environ: Mapping[str, str], seconds: Optional[float]
) -> List[Tuple[str, Optional[int], str]]:
    """Runs a script on all hosts at once. Gives each one's exit code, None if late, and output."""
    deadline = None if seconds is None else time.monotonic() + seconds
    results = []
    with contextlib.ExitStack() as cleanup:
        # Files, because a remote shell may leave a helper behind that holds a pipe open.
        logs = [cleanup.enter_context(tempfile.TemporaryFile()) for _ in names]
        shells = [
            cleanup.enter_context(_shell(name, script, environ, log.fileno()))
            for name, log in zip(names, logs)
        ]
        for name, shell, log in zip(names, shells, logs):
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(None if deadline is None else max(0, deadline - time.monotonic()))
            log.seek(0)
            results.append((name, shell.returncode, log.read().decode(errors="replace")))
    return results


@contextlib.contextmanager
def _shell(
    name: str, script: str, environ: Mapping[str, str], log: int
) -> Iterator["subprocess.Popen[bytes]"]:
    # As input to sh, the script depends on no login shell's quoting, and shows in no process list.
    with tempfile.TemporaryFile() as source:
        source.write(os.fsencode(script))
        source.seek(0)
        shell = subprocess.Popen(
            [*_agent(environ), name, "sh"],
            env=environ,
            stdin=source,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=signal_on_parent_death(signal.SIGKILL),
        )
    try:
        yield shell
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()


def _agent(environ: Mapping[str, str]) -> List[str]:
    """Reads the setting as Open MPI does: the first that exists, of choices between colons."""
    for choice in environ[_AGENT].split(":"):
        words = choice.split()
        if words and shutil.which(words[0], path=environ["PATH"]):
            return words
    raise SetupError(
        f"Other hosts are entered with `{environ[_AGENT]}`, which is not on PATH. "
        f"Install it, or name another remote shell in {_AGENT}."
    )


def _orted(stack: Stack) -> str:
    return os.path.join(os.path.dirname(os.path.realpath(stack.mpirun() or "")), "orted")


def _quoted(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
