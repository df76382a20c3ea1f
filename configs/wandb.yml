# Add this to a model's config to log to Weights & Biases. Without a key or a network, the run is kept offline.
use_wandb: true
wandb_project: megatron-lite
# wandb_team: my-team
# wandb_group: my-experiment
