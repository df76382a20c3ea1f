"""Looking into checkpoints and token files, and making a checkpoint from others or from a model in memory."""
