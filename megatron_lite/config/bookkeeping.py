"""The keys that say where and how a run is started, saved and logged, and not what it trains."""

from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.inference import GenerationConfig
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.config.logging import LoggingConfig

_STARTING_POINT = {"load", "iteration", "finetune", "no_load_optim", "no_save_optim"}

BOOKKEEPING_KEYS = {
    *LoggingConfig.model_fields,
    *LaunchConfig.model_fields,
    *GenerationConfig.model_fields,
    *(CheckpointConfig.model_fields.keys() - _STARTING_POINT),
    *("exit_interval", "gc_interval", "eval_launcher", "eval_sbatch_options"),
}
