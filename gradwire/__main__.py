"""Where the `gradwire` program starts, also as `python -m gradwire` and `python run.py`."""

import platform
import sys


def main() -> int:
    # Before the imports, some of which exist only on Linux.
    if platform.system() != "Linux":
        system = {"Darwin": "macOS"}.get(platform.system(), platform.system())
        instead = "WSL 2" if system == "Windows" else "a linux/amd64 container"
        sys.exit(f"gradwire runs only on Linux, not on {system}: use a Linux host or {instead}.")
    from gradwire.cli import main as command_line

    return command_line.main()


if __name__ == "__main__":
    sys.exit(main())
