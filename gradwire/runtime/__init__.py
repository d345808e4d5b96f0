"""What each process of a job needs before TensorFlow and MPI start.

Only the standard library is imported here, so the launcher can use it under any Python.
"""

from gradwire.runtime.cores import threads_per_rank
from gradwire.runtime.environment import prepare_rank
from gradwire.runtime.gpus import gpu_for_rank
from gradwire.runtime.requirements import check_stack

__all__ = ["check_stack", "gpu_for_rank", "prepare_rank", "threads_per_rank"]
