"""Sets up the stack and the ops, so that no later run needs the network or a compiler."""

import argparse

from gradwire.stack import ensure_stack
from gradwire.stack.choice import own_stack_fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The private stack and the ops go under $GRADWIRE_HOME (~/.cache/gradwire)."


def run(args: argparse.Namespace) -> int:
    stack = ensure_stack(verify=True)
    if stack.is_private and own_stack_fault(library_only=True) is None:
        # The user's scripts will run in their own stack, which needs its own build of the ops.
        ensure_stack(library_only=True)
    print(f"Ready: {stack.python}")
    return 0
