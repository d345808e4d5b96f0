"""Several "hosts" on one machine: network namespaces, joined by links of a given rate and delay.

    with linked_hosts(2, mbits=100) as hosts:
        subprocess.run(hosts.gradwire("doctor"), check=True)
        print(hosts.counters(0).sent)

Each host has its own name, addresses and mounts, and no route to anywhere else. A small process
holds its namespaces open. When its pipe from this process closes, it ends all that runs on the
host, and the kernel removes the rest. A user other than root works in a user namespace.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional, Sequence

from gradwire.errors import SetupError, UsageError
from gradwire.launcher import relay

INTERFACE = "eth0"
MOST_HOSTS = 64

_SUBNET = "192.0.2"  # Reserved for documentation, so it is no real host's.
_DISKS = "hosts"
_TOOLS = ("ip", "tc", "unshare", "nsenter", "mount")
_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])

# Takes the host's name, the network namespace of its maker, and a folder to remove at the end.
_HOLDER = """
import glob, os, shutil, signal, socket, sys
name, outside, folder = sys.argv[1:]
inside = os.readlink("/proc/self/ns/net")
assert inside != outside
socket.sethostname(name)
print("ready", flush=True)
sys.stdin.read()
for _ in range(3):
    for link in glob.glob("/proc/[0-9]*/ns/net"):
        try:
            if os.readlink(link) == inside and int(link.split("/")[2]) != os.getpid():
                os.kill(int(link.split("/")[2]), signal.SIGKILL)
        except OSError:
            pass
shutil.rmtree(folder, ignore_errors=True)
"""

# A host that refuses a connection is there.
_KNOCK = """
import errno, socket, sys
with socket.socket() as knock:
    knock.settimeout(10)
    sys.exit(knock.connect_ex((sys.argv[1], 1)) != errno.ECONNREFUSED)
"""

_FIND_GRADWIRE = "import sys; sys.path[:1] = []; sys.path.append(sys.argv.pop(1)); "


class NamespacesUnavailableError(SetupError):
    """This machine, or this user, cannot make the hosts."""


class Counters(NamedTuple):
    """The bytes through a host's interface so far, headers included."""

    sent: int
    received: int


class EmulatedHosts:
    """Made by `linked_hosts`. A host is given by its number, from 0."""

    def __init__(self, count: int, folder: Path, as_user: bool, cores_each: int) -> None:
        self.names = [f"host{host}" for host in range(count)]
        self.addresses = [f"{_SUBNET}.{host + 1}" for host in range(count)]
        self.agent = folder / "agent"
        self._folder = folder
        self._as_user = as_user
        self._cores, self._cores_each = sorted(os.sched_getaffinity(0)), cores_each
        self._holders: List["subprocess.Popen[str]"] = []
        self._relay: Optional["subprocess.Popen[str]"] = None
        self._conditions = relay.Conditions()
        self._new_folders: List[Path] = []

    def command(self, host: int, *words: object, cwd: Optional[Path] = None) -> List[str]:
        """A command line that becomes `words` on a host, by default in this working folder."""
        in_folder = ["sh", "-c", 'cd "$0" && exec "$@"', str(cwd or os.getcwd())]
        pinned = []
        if self._cores_each:
            places = range(host * self._cores_each, (host + 1) * self._cores_each)
            cores = ",".join(str(self._cores[at % len(self._cores)]) for at in places)
            pinned = [_tool("taskset"), "--cpu-list", cores]
        return [*self._enter(host), *pinned, *in_folder, *map(str, words)]

    def gradwire(
        self, *args: object, slots: int = 1, cwd: Optional[Path] = None, host: int = 0
    ) -> List[str]:
        """gradwire's command line on a host. Unless `args` has --hosts, it names all hosts."""
        words = list(map(str, args))
        if "--hosts" not in words:
            after_command = int(bool(words) and not words[0].startswith("-"))
            listed = ",".join(f"{name}:{slots}" for name in self.names)
            words[after_command:after_command] = ["--hosts", listed]
        code = "from gradwire.cli.main import main; sys.exit(main())"
        return self.python(code, *words, cwd=cwd, host=host)

    def python(self, code: str, *args: str, cwd: Optional[Path] = None, host: int = 0) -> List[str]:
        """A command line that runs `code` on a host, where it can start ranks on the others."""
        package_parent = Path(sys.modules["gradwire"].__path__[0]).parent
        program = [sys.executable, "-c", _FIND_GRADWIRE + code, package_parent]
        agent = f"OMPI_MCA_plm_rsh_agent={self.agent}"
        # UCX would take the machine's InfiniBand, and not the link.
        return self.command(host, "env", agent, "OMPI_MCA_pml=ob1", *program, *args, cwd=cwd)

    def run(self, host: int, tool: str, *args: object) -> None:
        """Runs a tool such as `ip` or `mount` on a host."""
        words = [*self._enter(host), _tool(tool), *map(str, args)]
        result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode != 0:
            raise _unavailable(f"`{tool} {' '.join(map(str, args))}` said: {result.stderr.strip()}")

    def set_rate(self, mbits: Optional[float], host: Optional[int] = None) -> None:
        """Limits what one host sends, or each of them, in Mb/s. None lifts the limit."""
        shaper = ["pfifo"]
        if mbits is not None:
            # A millisecond's worth, so that a short message cannot slip through at full speed.
            burst = max(4096, int(mbits * 125))
            shaper = ["tbf", "rate", f"{mbits * 1e6:.0f}", "burst", str(burst), "limit", "4mb"]
        for each in range(len(self.names)) if host is None else [host]:
            self.run(each, "tc", "qdisc", "replace", "dev", INTERFACE, "root", *shaper)

    def set_delay(self, ms: float, jitter_ms: float = 0) -> None:
        """Sets the round trip between any two hosts to `ms`, give or take `jitter_ms`."""
        self._tell_relay(self._conditions._replace(delay_ms=ms, jitter_ms=jitter_ms))

    def set_outage(self, is_out: bool) -> None:
        """During an outage, all that the hosts send each other is lost."""
        self._tell_relay(self._conditions._replace(is_out=is_out))

    def set_connected(self, host: int, is_connected: bool) -> None:
        """A host that is cut off goes on running, but no packet or login reaches it."""
        self.run(host, "ip", "link", "set", INTERFACE, "up" if is_connected else "down")

    def counters(self, host: int) -> Counters:
        table = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        fields = table.partition(f" {INTERFACE}:")[2].split()
        return Counters(sent=int(fields[8]), received=int(fields[0]))

    def processes(self, host: int) -> List[int]:
        """The ids of what runs on a host."""
        holder = self._holders[host].pid
        inside, found = os.readlink(f"/proc/{holder}/ns/net"), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == inside and int(process.name) != holder:
                    found.append(int(process.name))
        return found

    def _enter(self, host: int) -> List[str]:
        user = ["--user", "--preserve-credentials"] if self._as_user else []
        target = str(self._holders[host].pid)
        return [_tool("nsenter"), "--target", target, *user, "--net", "--uts", "--mount"]

    def _hold(self, name: str) -> int:
        """Makes the namespaces of one more host, and returns its number."""
        unshare = [_tool("unshare"), "--net", "--uts", "--mount", "--propagation", "private"]
        if self._as_user and self._holders:
            unshare = [*self._enter(0), *unshare]  # A link needs both ends in one user namespace.
        elif self._as_user:
            unshare += ["--user", "--map-root-user"]
        arguments = [name, os.readlink("/proc/self/ns/net"), str(self._folder)]
        self._holders.append(_start_python(unshare, "-c", _HOLDER, *arguments))
        _await_ready(self._holders[-1])
        return len(self._holders) - 1

    def _build(self, private: Sequence[Path], has_delay: bool) -> None:
        hosts = [self._hold(name) for name in self.names]
        if has_delay:
            self._link_by_relay()
        elif len(hosts) == 2:
            self._link(0, 1, INTERFACE)
        else:
            switch = self._hold("switch")
            self.run(switch, "ip", "link", "add", "switch", "up", "type", "bridge")
            for host in hosts:
                self._link(host, switch, f"port{host}")
                self.run(switch, "ip", "link", "set", f"port{host}", "master", "switch", "up")
        table = zip(["127.0.0.1", *self.addresses], ["localhost", *self.names])
        (self._folder / "hosts").write_text("".join(f"{ip} {name}\n" for ip, name in table))
        for host in hosts:
            self.run(host, "ip", "address", "add", f"{self.addresses[host]}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                self.run(host, "ip", "link", "set", interface, "up")
            self.run(host, "mount", "--bind", self._folder / "hosts", "/etc/hosts")
            for folder in (each.absolute() for each in private):
                (folder / self.names[host]).mkdir(parents=True, exist_ok=True)
                self.run(host, "mount", "--bind", folder / self.names[host], folder)
        self._write_agent()

    def _link(self, host: int, other: int, other_end: str) -> None:
        peer = ["peer", "name", other_end, "netns", self._holders[other].pid]
        self.run(host, "ip", "link", "add", INTERFACE, "type", "veth", *peer)

    def _link_by_relay(self) -> None:
        switch = self._hold("switch")
        self._relay = _start_python(self._enter(switch), relay.__file__, str(len(self.names)))
        _await_ready(self._relay)
        for host in range(len(self.names)):
            moved = ["netns", self._holders[host].pid, "name", INTERFACE]
            # The queue holds all that TCP can send while the relay waits for a core.
            self.run(switch, "ip", "link", "set", f"port{host}", *moved, "txqueuelen", 30000)

    def _tell_relay(self, conditions: relay.Conditions) -> None:
        if self._relay is None:
            raise ValueError("These hosts have no relay. Give linked_hosts a delay_ms, if only 0.")
        self._conditions = conditions
        print(json.dumps(conditions), file=self._relay.stdin, flush=True)
        _await_ready(self._relay)

    def _separate_disks(self, folder: Path) -> None:
        _check_separable(folder)
        for host, name in enumerate(self.names[1:], 1):
            disk = folder / _DISKS / name
            self._new_folders += [each for each in [disk, *disk.parents][::-1] if not each.exists()]
            try:
                disk.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"{disk} cannot be made: {error.strerror}.") from None
            self.run(host, "mount", "--bind", disk, folder)

    def _write_agent(self) -> None:
        """Like ssh, it gives its arguments to a shell in a new session, with a bare environment."""
        home = Path.home()
        login = ["env", "-i", f"HOME={home}", "PATH=/usr/local/bin:/usr/bin:/bin", "setsid", "-w"]
        lines = ["#!/bin/sh", 'host="$1"; shift', 'case "$host" in']
        for host, (name, address) in enumerate(zip(self.names, self.addresses)):
            words = self.command(host, *login, "sh", "-c", cwd=home if home.is_dir() else Path("/"))
            if self._as_user:  # It is called on a host, so it is in the user namespace already.
                words.remove("--user")
            knock = " ".join(map(shlex.quote, [sys.executable, "-I", "-S", "-c", _KNOCK, address]))
            enter = " ".join(map(shlex.quote, words))
            lines.append(f'{name}|{address}) {knock} && exec {enter} "$*";;')
        lines += ["esac", 'echo "no route to $host" >&2; exit 255', ""]
        self.agent.write_text("\n".join(lines))
        self.agent.chmod(0o700)

    def _close(self) -> None:
        for process in filter(None, [self._relay, *self._holders]):
            process.communicate()
        for folder in reversed(self._new_folders):
            with contextlib.suppress(OSError):  # Only those go that no job has used.
                if os.listdir(folder) == ["lock"]:  # A job that was refused leaves this.
                    (folder / "lock").unlink()
                folder.rmdir()


@contextlib.contextmanager
def linked_hosts(
    count: int = 2,
    mbits: Optional[float] = None,
    private: Sequence[Path] = (),
    as_user: Optional[bool] = None,
    cores_each: int = 0,
    delay_ms: Optional[float] = None,
    separate: Optional[Path] = None,
) -> Iterator[EmulatedHosts]:
    """Makes hosts named host0, host1, ..., and at the end kills what still runs on them.

    Args:
        mbits: the rate at which each host sends, in Mb/s. Beyond two hosts, several can send to
            one at once, so it may receive more.
        private: folders that differ from host to host. What host1 sees as `folder` is
            `folder/host1` from outside.
        as_user: whether to work in a user namespace. By default, all but root do.
        cores_each: how many cores a host is held to. With 0, it sees all of the machine's.
        delay_ms: the round trip between any two hosts. `set_delay` and `set_outage` need one, which
            may be 0.
        separate: a folder that only host0 sees as it is. In its place, host1 sees
            `separate/hosts/host1`, and so on.

    Raises:
        NamespacesUnavailableError: a tool, a kernel feature or the rights are lacking.
    """
    for tool in _TOOLS:
        _tool(tool)
    folder = Path(tempfile.mkdtemp(prefix="gradwire-hosts-"))
    as_user = os.geteuid() != 0 if as_user is None else as_user
    hosts = EmulatedHosts(count, folder, as_user, cores_each)
    try:
        hosts._build(private, has_delay=delay_ms is not None)
        if separate is not None:
            hosts._separate_disks(separate.resolve())
        if delay_ms is not None:
            hosts.set_delay(delay_ms)
        if mbits is not None:
            hosts.set_rate(mbits)
        yield hosts
    finally:
        hosts._close()
        shutil.rmtree(folder, ignore_errors=True)


def _check_separable(folder: Path) -> None:
    disks = folder / _DISKS
    if folder in (Path.cwd(), *Path.cwd().parents):
        raise UsageError(
            f"Each emulated host has its own {folder}, so it cannot hold the working folder, which "
            "all of them need. Choose another --model-dir."
        )
    found = disks.iterdir() if disks.is_dir() else []
    if disks.is_file() or not all(re.fullmatch(r"host\d+|\..*", each.name) for each in found):
        raise UsageError(
            f"{disks} was not made by gradwire, which needs that name for the disks of emulated "
            "hosts. Move it, or choose another folder."
        )


def _start_python(prefix: Sequence[str], *python_args: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [*prefix, sys.executable, "-I", "-S", *python_args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # It must outlive a signal to this process's group.
    )


def _await_ready(process: "subprocess.Popen[str]") -> None:
    said = process.stdout.readline().strip() if process.stdout else ""
    if said != "ready":
        raise _unavailable(said)


def _tool(name: str) -> str:
    path = shutil.which(name, path=_SEARCH_PATH)
    if path is None:
        raise _unavailable(f"there is no `{name}`")
    return path


def _unavailable(cause: str) -> NamespacesUnavailableError:
    return NamespacesUnavailableError(
        f"Hosts cannot be made from network namespaces here: {cause.rstrip('.')}. That takes "
        "iproute2 and util-linux, and root or user namespaces."
    )
