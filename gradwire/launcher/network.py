"""This host's names and IPv4 addresses, and those that --interface selects."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from typing import Dict, List, Optional

from gradwire.errors import UsageError

# These bridges have the same address on every host, so MPI would talk to itself through them.
HOST_ONLY_INTERFACES = ("docker0", "virbr0")

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def own_addresses() -> Dict[str, str]:
    """The address of each interface that has one."""
    addresses = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                addresses[name] = socket.inet_ntoa(answer[20:24])
    return addresses


def addresses_on(interface: Optional[str]) -> List[str]:
    """Where others may reach this host. `interface` lists names, or subnets such as 10.0.0.0/24."""
    own = own_addresses()
    if interface is None:
        usable = [address for name, address in own.items() if name not in HOST_ONLY_INTERFACES]
        return sorted(usable, key=lambda address: address.startswith("127."))
    chosen = [
        address
        for wanted in interface.split(",")
        for name, address in own.items()
        if name == wanted or _is_in_subnet(address, wanted)
    ]
    if not chosen:
        known = ", ".join(f"{name} ({address})" for name, address in own.items())
        raise UsageError(f"--interface {interface}: {socket.gethostname()} has only {known}.")
    return chosen


def is_this_host(name: str) -> bool:
    own = socket.gethostname().lower()
    if name.lower() in ("localhost", own, own.partition(".")[0]):
        return True
    try:
        return socket.gethostbyname(name) in own_addresses().values()
    except (OSError, UnicodeError):
        return False  # It may be an alias that only ssh knows.


def _is_in_subnet(address: str, subnet: str) -> bool:
    try:
        return "/" in subnet and ipaddress.ip_address(address) in ipaddress.ip_network(
            subnet, False
        )
    except ValueError:
        return False
