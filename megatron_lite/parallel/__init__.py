"""Process groups, the collectives of each kind of parallelism, and descriptions of how tensors are split."""
