"""What the commands do: the programs that run in the stack, and the files of a job."""
