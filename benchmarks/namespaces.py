"""The path by which users know the emulated hosts, which `--link` uses too."""

from gradwire.launcher.namespaces import EmulatedHosts, NamespacesUnavailableError, linked_hosts

__all__ = ["EmulatedHosts", "NamespacesUnavailableError", "linked_hosts"]
