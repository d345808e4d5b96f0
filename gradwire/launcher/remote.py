"""Adapts a launch to several hosts, and checks each of them before mpirun goes there."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from typing import Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

from gradwire.errors import SetupError, tell
from gradwire.files import gradwire_home, user_path
from gradwire.launcher import inspection
from gradwire.launcher.hosts import Host
from gradwire.launcher.mpirun import Launch
from gradwire.launcher.network import HOST_ONLY_INTERFACES, addresses_on
from gradwire.launcher.roster import Login
from gradwire.runtime import open_mpi
from gradwire.runtime.environment import apply_defaults
from gradwire.runtime.processes import signal_on_parent_death
from gradwire.stack import Stack
from gradwire.stack.packages import distributions_in
from gradwire.stack.private import is_gpu_chosen

_AGENT = "OMPI_MCA_plm_rsh_agent"
_SSH = "ssh -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=5"
_ANSWER_SECONDS, _LOGIN_SECONDS = 25, 5

# What remote ranks get of the launcher's environment, besides the OMPI_ variables that mpirun
# takes along. The rest, such as HOME and CUDA_VISIBLE_DEVICES, describes one host.
_FORWARDED = re.compile(
    r"(GRADWIRE|HOROVOD|KUNGFU|TF|NCCL|UCX|OMP|MKL|KMP|MALLOC|LC)_.*"
    r"|PYTHON.*|PATH|LD_LIBRARY_PATH|GLIBC_TUNABLES|LANG|SETUPTOOLS_USE_DISTUTILS"
    r"|SLURM_(?!STEP|PROCID|LOCALID|NODEID|TASK_PID|GTIDS|TOPOLOGY"
    r"|CPU_BIND|PTY|JWT|.*GPUS|.*_ON_NODE).*"
)

# What the stack's programs need to find their libraries and gradwire.
_TO_BOOT = ("PYTHONPATH", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH")

# What a check needs. It goes on a command line, which other users of a host can read.
_TO_CHECK = (*_TO_BOOT, "PATH", "GRADWIRE_HOME", "GRADWIRE_USER_PATH", "GRADWIRE_PACKAGES")


def spread(
    launch: Launch,
    stack: Stack,
    hosts: Sequence[Host],
    interface: Optional[str],
    starter: Optional[str],
) -> Launch:
    """`starter` is a scheduler's program to use in place of ssh."""
    environ = {**launch.environ, "GRADWIRE_HOME": os.path.abspath(gradwire_home())}
    with_paths = ["env", *(f"{name}={environ[name]}" for name in _TO_BOOT if name in environ)]
    defaults = {
        _AGENT: _SSH,
        # Otherwise the hosts would have to log in to each other too.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "OMPI_MCA_orte_launch_agent": _quoted([*with_paths, *stack.shielded(_orted(stack))]),
        # The faster mechanism needs ptrace, which containers usually forbid.
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        **interface_settings(interface, environ),
    }
    # A site's agent in a file is its way of calling ssh, which its own mpirun skips here too.
    if starter and _AGENT not in environ:
        # Open MPI cuts the setting at spaces and colons. PATH leads to the same Python.
        python = stack.python.name if re.search(r"[\s:]", str(stack.python)) else stack.python
        environ[_AGENT] = f"{python} -m node_shell {starter}"
        environ["OMPI_MCA_plm_rsh_args"] = ""
        # A daemon that left its starter would be taken for a task that has ended, and killed.
        defaults["OMPI_MCA_orte_leave_session_attached"] = "1"
        defaults["OMPI_MCA_plm_rsh_num_concurrent"] = str(len(hosts) + 1)
    # Not a default: Open MPI's other launchers would ignore the hosts that it is given.
    environ["OMPI_MCA_plm"] = "rsh"
    apply_defaults(environ, defaults)
    # Given a full path or a prefix, mpirun puts its own libraries on LD_LIBRARY_PATH, where the
    # stack's OpenSSL keeps the system's ssh from starting. PATH leads to the same mpirun.
    mpirun = [os.path.basename(launch.mpirun[0]), *launch.mpirun[1:], "--noprefix"]
    host_file = ""
    if all(host.name == host.address for host in hosts):
        mpirun += ["--host", ",".join(f"{name}:{slots}" for name, slots in hosts)]
    else:
        for host in hosts:
            port = f" port={host.port}" if host.port else ""
            host_file += f"{host.login} slots={host.slots}{port}\n"
    return launch._replace(
        mpirun=mpirun,
        host_file=host_file,
        agent=[*with_paths, *launch.agent],
        environ=environ,
        addresses=addresses_on(interface),
    )


def interface_settings(interface: Optional[str], environ: Mapping[str, str]) -> Dict[str, str]:
    """Chooses the network of Open MPI's two TCP layers, where the user or the site has not."""
    if not interface:
        bridges = ",".join(HOST_ONLY_INTERFACES)
        chosen = {
            "oob_tcp_if_exclude": bridges,
            "btl_tcp_if_exclude": f"127.0.0.1/8,sppp,{bridges}",
        }
    else:
        # UCX would choose a network of its own.
        chosen = {"oob_tcp_if_include": interface, "btl_tcp_if_include": interface, "pml": "ob1"}
    wanted = {open_mpi.PREFIX + name: value for name, value in chosen.items()}
    left = open_mpi.left_open(wanted, environ)
    if interface and open_mpi.settings({**environ, **left}).get("btl_tcp_if_include") != interface:
        warning = f"Open MPI's own choice of interfaces wins over --interface {interface}."
        tell(f"gradwire: warning: {warning}")
    return left


def forwarded(environ: Mapping[str, str]) -> Dict[str, str]:
    return {name: value for name, value in environ.items() if _FORWARDED.fullmatch(name)}


class Presence:
    """Shows on its host that a launcher runs `job`, for as long as it is kept.

    It is the name of an abstract socket, which goes with its process and leaves no file.
    """

    def __init__(self, job: str) -> None:
        self._prefix = f"gradwire-job-{hashlib.sha256(os.fsencode(job)).hexdigest()[:16]}-"
        self._since, self._socket = time.time_ns(), socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self._prefix}{self._since}")

    def log_in(self, host: Host, launch: Launch) -> Login:
        script = f"grep -s {self._prefix} /proc/net/unix; true"
        ((_, code, said),) = _on_each([host], script, launch.environ, _LOGIN_SECONDS)
        if code != 0:
            return Login(_cause(code, said, _LOGIN_SECONDS))
        others = [int(since) - self._since for since in re.findall(rf"@{self._prefix}(\d+)", said)]
        return Login(None, min(others, default=0) < 0, max(others, default=0) > 0)


def prepare_hosts(
    hosts: Sequence[Host], launch: Launch, stack: Stack, file: Optional[str], network: Optional[str]
) -> None:
    """Raises SetupError unless each host can run the job. Builds the ops where they are missing.

    `file` is the user's script, and `network` is what --interface names.
    """
    setup = "gradwire setup --gpu" if is_gpu_chosen() else "gradwire setup"
    set_up = f"Run `GRADWIRE_HOME={launch.environ['GRADWIRE_HOME']} {setup}` there."
    for_stack = set_up if stack.is_private else "Install the same stack there, at the same path."
    needs = {
        stack.command([])[-1]: "Put this version of gradwire there, at the same path.",
        str(stack.python): for_stack,
        _orted(stack): for_stack,
    }
    script = "".join(
        f"test -e {shlex.quote(path)} || "
        f"{{ echo {shlex.quote(f'{inspection.ANSWER}It lacks {path}. {remedy}')}; exit 1; }}; "
        for path, remedy in needs.items()
    )
    wants = [inspection.source_digest(), os.getcwd(), file, network]
    script += _running(launch, stack, "-m", inspection.__name__, json.dumps(wants))
    _require_of_each(hosts, script, launch.environ, _ANSWER_SECONDS)
    build = _running(launch, stack, "-m", "gradwire.cc_ops.build")
    for host, code, said in _on_each(hosts, build, launch.environ, None):
        if code != 0:
            raise SetupError(f"{said}The ops could not be built on host {host.address}. {set_up}")


def install_packages(
    hosts: Sequence[Host], launch: Launch, stack: Stack, requirements: str
) -> None:
    """Has each host install what `stack` has from `requirements`, or raises SetupError."""
    assert stack.packages is not None
    file = os.path.abspath(user_path(requirements))
    packages = [file, str(stack.packages), distributions_in(stack.packages)]
    program = ("-m", inspection.__name__, inspection.INSTALL, json.dumps(packages))
    script = f"cd {shlex.quote(os.getcwd())} && {_running(launch, stack, *program)}"
    _require_of_each(hosts, script, launch.environ, None)


def _running(launch: Launch, stack: Stack, *python_args: str) -> str:
    variables = [f"{name}={launch.environ[name]}" for name in _TO_CHECK if name in launch.environ]
    return f"exec {_quoted(['env', *variables, *stack.command(python_args)])} </dev/null"


def _require_of_each(
    hosts: Sequence[Host], script: str, environ: Mapping[str, str], seconds: Optional[float]
) -> None:
    """`script` succeeds, or names a fault as `inspection` does."""
    for host, code, said in _on_each(hosts, script, environ, seconds):
        _, has_answered, fault = said.rpartition(inspection.ANSWER)
        if has_answered:
            raise SetupError(f"Host {host.address} cannot run the job. {fault.splitlines()[0]}")
        if code != 0:
            raise SetupError(_unreachable(host, code, said, environ))


def _cause(code: Optional[int], said: str, seconds: float) -> str:
    last_words = said.strip().splitlines()[-1:] or [f"exit code {code}"]
    return f"no answer within {seconds} s" if code is None else last_words[0].rstrip(".")


def _unreachable(host: Host, code: Optional[int], said: str, environ: Mapping[str, str]) -> str:
    cause = _cause(code, said, _ANSWER_SECONDS)
    name, login = host.address, _login(host, environ)
    if "Traceback" in said or "No module named" in said:
        return f"Host {name} cannot run gradwire: {cause}. Give it this version and its stack."
    if "node_shell" in login:
        return f"{login[login.index('node_shell') + 1]} cannot start a task on {name}: {cause}."
    return (
        f"Host {name} cannot be reached: {cause}. "
        f"`{_quoted([*login, 'true'])}` must work, and ask for no password."
    )


def _on_each(
    hosts: Sequence[Host], script: str, environ: Mapping[str, str], seconds: Optional[float]
) -> List[Tuple[Host, Optional[int], str]]:
    """Runs a script on all hosts at once. Gives each one's exit code, None if late, and output."""
    deadline = None if seconds is None else time.monotonic() + seconds
    results = []
    with contextlib.ExitStack() as cleanup:
        # Files, because a remote shell may leave a helper behind that holds a pipe open.
        logs = [cleanup.enter_context(tempfile.TemporaryFile()) for _ in hosts]
        shells = [
            cleanup.enter_context(_shell(host, script, environ, log.fileno()))
            for host, log in zip(hosts, logs)
        ]
        for host, shell, log in zip(hosts, shells, logs):
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(None if deadline is None else max(0, deadline - time.monotonic()))
            log.seek(0)
            results.append((host, shell.returncode, log.read().decode(errors="replace")))
    return results


@contextlib.contextmanager
def _shell(
    host: Host, script: str, environ: Mapping[str, str], log: int
) -> Iterator["subprocess.Popen[bytes]"]:
    # Not as input to sh, which neither kubectl nor a scheduler passes on.
    shell = subprocess.Popen(
        [*_login(host, environ), _quoted(["sh", "-c", script])],
        env=environ,
        stdin=subprocess.DEVNULL,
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


def _login(host: Host, environ: Mapping[str, str]) -> List[str]:
    """The command with which Open MPI will enter a host."""
    settings = open_mpi.settings(environ)
    agents = settings["plm_rsh_agent"]
    options = [*settings.get("plm_rsh_args", "").split(), *(["-p", host.port] if host.port else [])]
    # The first that exists, of choices between colons.
    for words in (choice.split() for choice in agents.split(":")):
        if words and shutil.which(words[0], path=environ["PATH"]):
            return [*words, *options, host.login]
    raise SetupError(
        f"Other hosts are entered with `{agents}`, which is not on PATH. "
        f"Install it, or name another remote shell in {_AGENT}."
    )


def _orted(stack: Stack) -> str:
    return os.path.join(os.path.dirname(os.path.realpath(stack.mpirun() or "")), "orted")


def _quoted(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
