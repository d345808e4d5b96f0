"""The script that the stack's Python runs: `start.py <what would follow "python">`."""

import sys

from gradwire.runtime.program import run_program

if __name__ == "__main__":
    run_program(sys.argv[1:])
