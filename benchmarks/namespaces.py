"""The path by which users know the emulated hosts, which `--link` uses too."""

from gradwire.launcher.namespaces import Hosts, NamespacesUnavailableError, linked_hosts

__all__ = ["Hosts", "NamespacesUnavailableError", "linked_hosts"]
