"""Train a grid of configs. `grid` expands it, `state` gives each run its folders, `local` or `slurm` starts a `worker`
for each unfinished run, and `results` compares them. Nothing here loads torch.
"""
