"""Turning a machine, a hostfile or a SLURM job into ranks, and ending them together.

A *placement* (`local`, `slurm`, `runners`) only knows how to start processes. Everything else is the same wherever they
run: each rank (`rank`) keeps a connection (`link`) to one *monitor*, which loads no torch. The monitor hands out the
config, passes on requests to stop, notices a failure or a hang, reports it once, and takes every rank down with it.
It runs in the launcher (`job`), or beside rank 0 if srun, torchrun or mpirun started the ranks (`standalone`).
"""

from megatron_lite.launch.launcher import launch, prepare_job, run_job

__all__ = ["launch", "prepare_job", "run_job"]
