"""Turning a machine, a hostfile or a SLURM job into ranks that run the caller's program, and ending them together.

`start/` creates the processes, and `supervise/` watches them. The supervisor runs in the `launcher`, or beside rank 0
if srun, torchrun or mpirun started the ranks (`standalone`). Each `rank` reads its `identity`, sets its `environment`,
joins the `process_group` and calls the program.
"""

from megatron_lite.launch.launcher import launch, prepare_job

__all__ = ["launch", "prepare_job"]
