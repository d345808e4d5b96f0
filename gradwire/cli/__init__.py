"""The command line. Its modules import only the standard library until a command runs."""
