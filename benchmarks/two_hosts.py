"""Runs a benchmark's ranks on two hosts of one core each, or else on this host."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterator, Optional, Sequence

from gradwire.benchmarks import pytorch_peer
from gradwire.benchmarks.harness import GRADWIRE, step_of_short_job
from gradwire.errors import GradwireError
from gradwire.launcher import run_ranks
from gradwire.launcher.namespaces import EmulatedHosts, NamespacesUnavailableError, linked_hosts


class TwoHosts:
    def __init__(self, hosts: Optional[EmulatedHosts]) -> None:
        self._hosts = hosts
        self.are_real = hosts is not None

    def describe(self, link: str) -> str:
        return f"two hosts at {link}" if self.are_real else "one host, through shared memory"

    def figures_of(
        self, module: str, arguments: Sequence[object], mbits: Optional[float], slots: int = 1
    ) -> Any:
        """The module gets the path of a JSON file before `arguments`, and its rank 0 writes it."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "figures.json")
            program = ["-m", f"gradwire.benchmarks.{module}", str(out), *map(str, arguments)]
            if self._hosts is None:
                code = run_ranks(program, 2 * slots)
            else:
                self._hosts.set_rate(mbits)
                code = subprocess.call(self._hosts.gradwire("launch", *program, slots=slots))
            if code != 0:
                raise GradwireError(f"The ranks ended with exit code {code}.")
            return json.loads(out.read_text())

    def step_of_job(self, model: str, flags: Sequence[str], mbits: Optional[float]) -> float:
        if self._hosts is None:
            return step_of_short_job(GRADWIRE, model, *flags)
        self._hosts.set_rate(mbits)
        return step_of_short_job(self._hosts.gradwire("train"), model, *flags)

    def steps_of_pytorch(self, mbits: Optional[float]) -> Dict[str, float]:
        """The U-Net's, by the hook of DistributedDataParallel."""
        if self._hosts is not None:
            self._hosts.set_rate(mbits)
        return pytorch_peer.step_seconds(pytorch_peer.HOOKS, self._hosts, 2)


@contextlib.contextmanager
def two_hosts() -> Iterator[TwoHosts]:
    with contextlib.ExitStack() as stack:
        hosts = None
        try:
            hosts = stack.enter_context(linked_hosts(one_core_each=True))
        except NamespacesUnavailableError as error:
            print(f"{error}\nSo only shared memory is measured.", flush=True)
        yield TwoHosts(hosts)
