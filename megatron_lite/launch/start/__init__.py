"""Starting ranks: on this machine (`local`), in a SLURM job (`slurm`), or on the hosts of a hostfile (`runners`).

Each gives a `Placement`, the commands to run. `choice` picks one, and `children` runs it.
"""
