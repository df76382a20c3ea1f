# Add this to a model's config to run in a SLURM job. Outside one, the launcher prints the sbatch line to use.
launcher: slurm
max_restarts: 0 # with `save` set, raise this to ride out crashes inside the allocation
# account: my-account
# exit_duration_in_mins: 1410 # save and requeue after this long, where the queue's warning signal is not available
# env:
#   NCCL_DEBUG: WARN
