"""Process groups, the collectives of tensor parallelism, and descriptions of how tensors are split."""
