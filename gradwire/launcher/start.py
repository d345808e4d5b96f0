"""Starts a job, or joins the one that this process is already in."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

from gradwire.errors import GradwireError, SetupError, UsageError, tell
from gradwire.launcher import remote
from gradwire.launcher.allocation import find_allocation
from gradwire.launcher.hosts import Host, read_host_file
from gradwire.launcher.mpirun import Launch
from gradwire.launcher.namespaces import MOST_HOSTS, linked_hosts
from gradwire.launcher.network import addresses_on, is_this_host
from gradwire.launcher.options import JobOptions
from gradwire.launcher.output import Output
from gradwire.launcher.restarts import Restarts
from gradwire.launcher.roster import Roster
from gradwire.launcher.stalls import STALL_CHECK, stall_check_seconds
from gradwire.runtime import slurm
from gradwire.runtime.environment import apply_defaults
from gradwire.runtime.placement import Placement, find_placement
from gradwire.runtime.processes import run_forwarding_signals
from gradwire.stack import Stack, ensure_stack
from gradwire.stack.choice import is_our_program

# Without the working folder on its path, where a user's file could shadow a standard module.
_AGENT = "import sys; del sys.path[0]; from gradwire.launcher.agent import main; main()"

# Given as variables, not as flags of mpirun, so that the user's own can win.
_MPIRUN_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    # Bound to one core, a rank would have all of its threads on it.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    # The agents join output into lines, and a rank that is killed has none left in a buffer.
    "PYTHONUNBUFFERED": "1",
    # Otherwise TensorFlow's import of distutils loads all of setuptools, which takes 0.2 s.
    "SETUPTOOLS_USE_DISTUTILS": "stdlib",
}

# mpirun is told the hosts, and must not mix its own reading of an allocation in.
_ONLY_OUR_HOSTS = ("--default-hostfile", "none", "--mca", "ras", "^slurm,tm,lsf,gridengine")


def run_ranks(
    python_args: Sequence[str], ranks: Optional[int] = None, options: Optional[JobOptions] = None
) -> int:
    """Runs `script.py ...`, `-m module ...` or `-c code ...` on every rank of a job.

    Sets up the stack and the ops if need be. Under mpirun, horovodrun or srun, this process
    becomes one rank of that job. Otherwise it starts `ranks` ranks: by default one for each slot
    of `options.hosts` or of a scheduler's allocation, or else two.

    Returns:
        0 if all ranks ended normally, or else the exit code of the first to fail.
    """
    options = options or JobOptions()
    if ranks is not None and ranks < 1:
        raise UsageError(f"--np must be at least 1, not {ranks}.")
    placement = find_placement()
    if options.link_hosts and not options.emulating_flag:
        raise UsageError("--link-hosts goes with --link or --link-delay.")
    if options.emulating_flag:
        if placement or options.hosts or options.interface:
            raise UsageError(
                f"{options.emulating_flag} makes hosts of its own on this machine. Leave out "
                "--hosts and --interface, and run it without mpirun or srun."
            )
        return _run_on_emulated_hosts(python_args, ranks or options.link_hosts, options)
    if placement:
        _join(placement, ranks, options)
        stack = ensure_stack(not is_our_program(python_args), requirements=options.requirements)
        slurm.check_tasks_can_join(stack.environment(), _typed_command())
        return stack.run(python_args)
    count, output = options.count_ranks(ranks), Output()
    plan = _Plan(python_args, count, options)
    roster = None
    if options.min_hosts:
        folder = options.separate_folder and os.path.abspath(options.separate_folder)
        presence = remote.Presence(folder or json.dumps([os.getcwd(), *python_args]))
        roster = Roster(
            plan.list_hosts,
            lambda host: presence.log_in(host, plan.launch_on([host])),
            lambda host: plan.prepare([host]),
            lambda text: output.conclude(f"gradwire: {text}\n"),
        )
        roster.most_ranks = ranks
    else:
        plan.prepare(plan.hosts)
    return Restarts(plan.launch_on, options, output, roster).run(count)


def _run_on_emulated_hosts(
    python_args: Sequence[str], ranks: Optional[int], options: JobOptions
) -> int:
    ranks = options.count_ranks(ranks)
    count = options.link_hosts or ranks
    if not 2 <= count <= min(ranks, MOST_HOSTS):
        raise UsageError(
            f"{options.emulating_flag} needs 2 to {MOST_HOSTS} hosts with a rank or more on each; "
            f"got {count} host(s) and {ranks} rank(s). Change --np or --link-hosts."
        )
    # The hosts have no route to a download.
    ensure_stack(not is_our_program(python_args), requirements=options.requirements)
    cores_each = max(1, len(os.sched_getaffinity(0)) // count)
    delay_ms, folder = options.link_delay_ms, options.separate_folder
    separate = Path(folder) if folder and delay_ms is not None else None
    with linked_hosts(
        count, options.link_mbits, cores_each=cores_each, delay_ms=delay_ms, separate=separate
    ) as hosts:
        slots = [(name, len(range(at, ranks, count))) for at, name in enumerate(hosts.names)]
        inner = options._replace(hosts=(), link_mbits=None, link_delay_ms=None, link_hosts=None)
        request = json.dumps([python_args, slots, inner])
        return run_forwarding_signals(hosts.python(f"import {__name__} as m; m.main()", request))


def main() -> None:
    """On the first emulated host."""
    python_args, slots, fields = json.loads(sys.argv[1])
    options = JobOptions(*fields)._replace(hosts=tuple(Host(*each) for each in slots))
    try:
        sys.exit(run_ranks(python_args, None, options))
    except GradwireError as error:
        tell(f"gradwire: error: {error}")
        sys.exit(error.exit_code)


def _join(placement: Placement, ranks: Optional[int], options: JobOptions) -> None:
    if ranks not in (None, placement.size):
        raise UsageError(
            f"--np {ranks} contradicts the job that this process is in, which has "
            f"{placement.size} rank(s). Leave --np out."
        )
    for name in ("hosts", "max_restarts", "min_hosts"):
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(
                f"{flag} needs gradwire to start the ranks, but mpirun, horovodrun or srun has "
                f"started them. Run gradwire by itself, or leave {flag} out."
            )
    if options.interface:
        addresses_on(options.interface)
        os.environ.update(remote.interface_settings(options.interface, os.environ))


def _typed_command() -> str:
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else ["gradwire"]
    return " ".join(map(shlex.quote, [*program, *sys.argv[1:]]))


class _Plan:
    """How a command is started on the job's hosts, or on some of them."""

    def __init__(self, python_args: Sequence[str], ranks: int, options: JobOptions) -> None:
        if options.interface:
            addresses_on(options.interface)  # Refuses a wrong name before any set-up.
        allocation = options.allocation()
        self.hosts = allocation.hosts_for(ranks) if allocation else options.hosts
        if options.min_hosts and not options.host_file and options.min_hosts > len(self.hosts):
            raise UsageError(
                f"--min-hosts is {options.min_hosts}, and the job has {len(self.hosts)} host(s) "
                "from --hosts or a scheduler."
            )
        self._python_args, self._options = python_args, options
        self._is_ours = is_our_program(python_args)
        self._stack = ensure_stack(not self._is_ours, requirements=options.requirements)
        if allocation and not options.min_hosts:
            where = f"{min(ranks, len(self.hosts))} host(s) of {allocation.source}"
            tell(f"gradwire: {ranks} rank(s) on {where}.")
        self._launches: Dict[Tuple[Host, ...], Launch] = {}

    def list_hosts(self) -> Sequence[Host]:
        return read_host_file(self._options.host_file) if self._options.host_file else self.hosts

    def prepare(self, hosts: Sequence[Host]) -> None:
        others, stack, options = _others_among(hosts), self._stack, self._options
        if not others:
            return
        first, launch = self._python_args[0], self.launch_on(hosts)
        script = None if first in ("-m", "-c") else os.path.abspath(first)
        remote.prepare_hosts(others, launch, stack, script, options.interface)
        if options.requirements is not None:
            remote.install_packages(others, launch, stack, options.requirements)

    def launch_on(self, hosts: Optional[Sequence[Host]]) -> Launch:
        key = tuple(self.hosts if hosts is None else hosts)
        if key not in self._launches:
            self._launches[key] = self._build(key)
        return self._launches[key]

    def _build(self, hosts: Sequence[Host]) -> Launch:
        stack, options, others = self._stack, self._options, _others_among(hosts)
        environ = stack.environment()
        defaults = dict(_MPIRUN_DEFAULTS)
        if sys.stdout.isatty():
            defaults["GRADWIRE_TERMINAL_COLUMNS"] = str(shutil.get_terminal_size().columns or 80)
        freeze_seconds, idle_seconds = options.freeze_limits(self._is_ours)
        stall_check = None
        if freeze_seconds and STALL_CHECK not in environ:
            stall_check = stall_check_seconds(idle_seconds)
            defaults[STALL_CHECK] = str(stall_check)
        if not others:
            # "isolated" does not even look for ssh.
            defaults.update(OMPI_MCA_oob_tcp_if_include="lo", OMPI_MCA_plm="isolated")
        environ.pop("OMPI_MCA_ras", None)
        apply_defaults(environ, defaults)
        launch = Launch(
            mpirun=[_open_mpirun(stack), *_ONLY_OUR_HOSTS],
            agent=[str(stack.python), "-c", _AGENT],
            command=stack.command(self._python_args),
            environ=environ,
            most_ranks=sum(host.slots for host in hosts) if options.hosts else 0,
            freeze_seconds=freeze_seconds,
            idle_seconds=idle_seconds,
            stall_check=stall_check,
            is_script=not self._is_ours,
        )
        if not others:
            return _on_loopback(launch, stack)
        return remote.spread(launch, stack, hosts, options.interface, _starter(others))


def _others_among(hosts: Sequence[Host]) -> List[Host]:
    return [host for host in hosts if not is_this_host(host.address)]


def _on_loopback(launch: Launch, stack: Stack) -> Launch:
    """Confines mpirun alone. A script's own server listens where the script says."""
    theirs = launch.environ.get("LD_PRELOAD", "")
    return launch._replace(
        mpirun=["env", f"LD_PRELOAD={theirs} {stack.loopback_library}", *launch.mpirun],
        agent=["env", f"LD_PRELOAD={theirs}", *launch.agent],
    )


def _starter(hosts: Sequence[Host]) -> Optional[str]:
    """The scheduler's way into the hosts, if they are its own and it is installed."""
    try:
        allocation = find_allocation()
    except GradwireError:
        return None  # The hosts are then those of --hosts.
    if allocation is None or not {host.name for host in hosts} <= dict(allocation.hosts).keys():
        return None
    return allocation.starter if allocation.starter and shutil.which(allocation.starter) else None


def _open_mpirun(stack: Stack) -> str:
    mpirun = stack.mpirun()
    if mpirun is None:
        raise SetupError(f"There is no mpirun beside {stack.python} or on PATH.")
    if not stack.is_private and not os.path.realpath(mpirun).endswith("orterun"):
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        found = re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", version)
        if not found or int(found[1]) > 4:
            whose = f"Open MPI {found[1]}'s" if found else "not Open MPI's"
            raise SetupError(
                f"{mpirun} is {whose}, and gradwire starts ranks only with Open MPI 4 or older. "
                f"Start them with it, and gradwire joins them: `mpirun -np 2 {_typed_command()}`."
            )
    return mpirun
