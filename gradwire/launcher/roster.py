"""The hosts of a job under --min-hosts: which are listed, which answer, and which are left out."""

import dataclasses
import math
import threading
import time
from typing import Callable, Collection, Dict, List, NamedTuple, Optional, Sequence, Tuple

from gradwire.errors import GradwireError, UsageError
from gradwire.launcher.hosts import Host
from gradwire.launcher.network import is_this_host

SILENT_SECONDS = 11.5
"""After so long without a word, a host must answer a login. An outage of 10 s is over by then."""

_RETRY_SECONDS = 3.0
_MOST_FAILURES, _FAILURE_SECONDS = 3, 600.0
# Clouds give up to two minutes' notice, during which the host still answers.
_NOTICE_SECONDS = 300.0


class Login(NamedTuple):
    """What came of a login to a host."""

    fault: Optional[str] = None
    """Why it does not answer."""
    has_earlier_launcher: bool = False
    has_later_launcher: bool = False
    """Of the same job. One comes to be when the user takes a host that is cut off for lost."""


@dataclasses.dataclass
class _Record:
    """Of one host. A thread of its own looks at it."""

    is_local: bool
    answers: Optional[bool] = None
    """None until the next look has ended."""
    fault: str = ""
    error: Optional[GradwireError] = None
    """Why it cannot run the job, although it answers."""
    is_prepared: bool = False
    is_being_looked_at: bool = False
    looked_at: float = -math.inf
    noticed_at: float = -math.inf
    failed_at: List[float] = dataclasses.field(default_factory=list)

    def obstacle(self) -> Optional[str]:
        now = time.monotonic()
        if sum(now < at + _FAILURE_SECONDS for at in self.failed_at) >= _MOST_FAILURES:
            return f"it has failed {_MOST_FAILURES} times in {_FAILURE_SECONDS / 60:g} minutes"
        if now < self.noticed_at + _NOTICE_SECONDS:
            return "it was sent SIGTERM"
        return None if self.answers else self.fault


class Roster:
    """
    Args:
        list_hosts: may give others each time, as a host file is edited.
        log_in: it takes a few seconds at most.
        prepare: raises unless a host that answers can run the job.
        say: takes a line for the user.
    """

    def __init__(
        self,
        list_hosts: Callable[[], Sequence[Host]],
        log_in: Callable[[Host], Login],
        prepare: Callable[[Host], None],
        say: Callable[[str], None],
    ) -> None:
        self._list_hosts, self._log_in, self._prepare, self._say = list_hosts, log_in, prepare, say
        self.most_ranks: Optional[int] = None
        """None is one for each slot."""
        self.successor: Optional[str] = None
        """The host of a later launcher of this job, to which this one gives way."""
        self._listed: List[Host] = []
        self._listed_at = -math.inf
        self._records: Dict[str, _Record] = {}
        self._by_rank: List[Host] = []
        self._said: Dict[str, Optional[str]] = {}

    @property
    def present(self) -> List[Host]:
        """The launcher's own comes first, as it does for Open MPI."""
        able = [host for host in self._listed if self._records[host.name].obstacle() is None]
        return sorted(able, key=lambda host: not self._records[host.name].is_local)

    def call_roll(self, is_interrupted: Callable[[], object]) -> None:
        """Returns once it is known of each host whether it answers."""
        self.poll()
        while any(self._records[host.name].answers is None for host in self._listed):
            if is_interrupted():
                return
            time.sleep(0.02)
            self.poll()

    def raise_any_error(self) -> None:
        """Before the first start, a host that is wrongly set up is the user's to mend."""
        for record in self._records.values():
            if record.error:
                raise record.error

    def take_places(self) -> Tuple[List[Host], int]:
        """The hosts of the next start, and its number of ranks."""
        self._by_rank = self._places()
        return self.present, len(self._by_rank)

    def poll(self, silent_ranks: Collection[int] = ()) -> None:
        """Looks for hosts that have come, and after those that are silent. It does not wait."""
        now = time.monotonic()
        if now > self._listed_at + _RETRY_SECONDS:
            self._listed_at = now
            self._read_list()
        silent = {self._by_rank[rank].name for rank in silent_ranks}
        for host in self._listed:
            record = self._records[host.name]
            is_in_doubt = host.name in silent or record.obstacle() is not None
            is_due = record.answers is None or now > record.looked_at + _RETRY_SECONDS
            if is_in_doubt and is_due and not record.is_being_looked_at:
                record.is_being_looked_at = True
                threading.Thread(target=self._look_at, args=(host, record), daemon=True).start()
            if record.answers is not None:
                self._tell_of(host.name, record.obstacle())

    def lost_rank(self) -> Optional[int]:
        """One whose host has stopped answering."""
        answers = [self._records[host.name].answers for host in self._by_rank]
        return answers.index(False) if False in answers else None

    def host_of(self, rank: int) -> str:
        return self._by_rank[rank].address

    def leavers(self) -> List[str]:
        """Hosts that have ranks, and are to have none."""
        present = {host.name for host in self.present}
        return sorted({host.address for host in self._by_rank if host.name not in present})

    def newcomers(self) -> List[str]:
        """Hosts on which the job could grow."""
        places = self._places()
        added = {host.address for host in places if host not in self._by_rank}
        return sorted(added) if len(places) > len(self._by_rank) else []

    def note_notice(self, rank: int) -> None:
        self._records[self._by_rank[rank].name].noticed_at = time.monotonic()

    def note_failure(self, rank: Optional[int], is_interrupted: Callable[[], object]) -> bool:
        """Returns whether a host is to blame: one that does not answer, or else that of `rank`."""
        used = [self._records[name] for name in {host.name for host in self._by_rank}]
        for record in used:
            record.answers = record.answers and None
        self.call_roll(is_interrupted)
        blamed = [record for record in used if record.answers is False]
        if not blamed and rank is not None:
            blamed = [self._records[self._by_rank[rank].name]]
        for record in blamed:
            record.failed_at.append(time.monotonic())
        return bool(blamed)

    def _places(self) -> List[Host]:
        """The host of each rank."""
        return [host for host in self.present for _ in range(host.slots)][: self.most_ranks]

    def _read_list(self) -> None:
        try:
            self._listed, fault = list(self._list_hosts()), None
        except GradwireError as error:
            fault = f"{error} The hosts stay as they were."
        if fault and fault != self._said.get(""):
            self._say(f"warning: {fault}")
        self._said[""] = fault
        for host in self._listed:
            if host.name not in self._records:
                self._records[host.name] = _Record(is_this_host(host.address))

    def _look_at(self, host: Host, record: _Record) -> None:
        refusal = None
        try:
            login = Login() if record.is_local else self._log_in(host)
            fault = login.fault
            if login.has_later_launcher:
                self.successor, fault = host.address, "it has a later launcher of this job"
            elif login.has_earlier_launcher:
                raise UsageError(f"This job is running already, from {host.address}.")
            elif fault:  # What comes back under its name may be another machine.
                record.noticed_at, record.is_prepared = -math.inf, False
            elif not (record.is_local or record.is_prepared):
                self._prepare(host)
                record.is_prepared = True
        except GradwireError as error:
            fault, refusal = str(error), error
        record.error = refusal
        record.fault, record.answers = (fault or "").rstrip("."), fault is None
        record.looked_at, record.is_being_looked_at = time.monotonic(), False

    def _tell_of(self, name: str, obstacle: Optional[str]) -> None:
        # The words of a failed login may change from one try to the next.
        if obstacle and not self._said.get(name):
            self._say(f"{name} is left out: {obstacle}.")
        self._said[name] = obstacle
