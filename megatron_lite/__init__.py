"""Config-driven LLM pretraining. The names in `__all__` are the Python API; all else may change.

They are imported when first used, so that importing the package does not load torch.
"""

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api": "build_model load_model load_tokenizer open_tokens save_model train",
    "config": "NeoXArgs load_config",
    "config.layers.shared": "SAME_FUNCTION",
    "config.layers.sublayer": "FFNConfig MixerConfig",
    "config.optimizers": "AdamParams OptimizerParams",
    "config.registration": "register_config",
    "config.section": "ConfigSection",
    "model.build": "Build",
    "model.context": "Context DecodingCache",
    "model.linear": "ColumnLinear Linear RowLinear",
    "model.norms": "Norm",
    "model.parameters": "declare declare_buffer",
    "model.output": "ModelOutput",
    "model.registry": "register_block_type register_ffn register_mixer",
    "model.sublayer": "Sublayer",
    "monitoring.callbacks": "Callback register_callback",
    "parallel.tensor": "TensorParallel",
    "plugins.loading": "load_plugin",
    "training.optim.base": "MatrixOptimizer Optimizer OptimizerStep",
    "training.optim.optimizers": "register_optimizer",
    "training.objectives": "Batch Objective register_objective",
    "training.optim.schedules": "SchedulePoint register_schedule",
    "utils.errors": "TrainingError UserError",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_HOMES)

TYPE_CHECKING = False  # not typing's: every command begins here, and cannot yet handle a Ctrl-C during an import
if TYPE_CHECKING:  # the same names, for type checkers and editors
    from megatron_lite.api import build_model as build_model
    from megatron_lite.api import load_model as load_model
    from megatron_lite.api import load_tokenizer as load_tokenizer
    from megatron_lite.api import open_tokens as open_tokens
    from megatron_lite.api import save_model as save_model
    from megatron_lite.api import train as train
    from megatron_lite.config import NeoXArgs as NeoXArgs
    from megatron_lite.config import load_config as load_config
    from megatron_lite.config.layers.shared import SAME_FUNCTION as SAME_FUNCTION
    from megatron_lite.config.layers.sublayer import FFNConfig as FFNConfig
    from megatron_lite.config.layers.sublayer import MixerConfig as MixerConfig
    from megatron_lite.config.optimizers import AdamParams as AdamParams
    from megatron_lite.config.optimizers import OptimizerParams as OptimizerParams
    from megatron_lite.config.registration import register_config as register_config
    from megatron_lite.config.section import ConfigSection as ConfigSection
    from megatron_lite.model.build import Build as Build
    from megatron_lite.model.context import Context as Context
    from megatron_lite.model.context import DecodingCache as DecodingCache
    from megatron_lite.model.linear import ColumnLinear as ColumnLinear
    from megatron_lite.model.linear import Linear as Linear
    from megatron_lite.model.linear import RowLinear as RowLinear
    from megatron_lite.model.norms import Norm as Norm
    from megatron_lite.model.output import ModelOutput as ModelOutput
    from megatron_lite.model.parameters import declare as declare
    from megatron_lite.model.parameters import declare_buffer as declare_buffer
    from megatron_lite.model.registry import register_block_type as register_block_type
    from megatron_lite.model.registry import register_ffn as register_ffn
    from megatron_lite.model.registry import register_mixer as register_mixer
    from megatron_lite.model.sublayer import Sublayer as Sublayer
    from megatron_lite.monitoring.callbacks import Callback as Callback
    from megatron_lite.monitoring.callbacks import register_callback as register_callback
    from megatron_lite.parallel.tensor import TensorParallel as TensorParallel
    from megatron_lite.plugins.loading import load_plugin as load_plugin
    from megatron_lite.training.objectives import Batch as Batch
    from megatron_lite.training.objectives import Objective as Objective
    from megatron_lite.training.objectives import register_objective as register_objective
    from megatron_lite.training.optim.base import MatrixOptimizer as MatrixOptimizer
    from megatron_lite.training.optim.base import Optimizer as Optimizer
    from megatron_lite.training.optim.base import OptimizerStep as OptimizerStep
    from megatron_lite.training.optim.optimizers import register_optimizer as register_optimizer
    from megatron_lite.training.optim.schedules import SchedulePoint as SchedulePoint
    from megatron_lite.training.optim.schedules import register_schedule as register_schedule
    from megatron_lite.utils.errors import TrainingError as TrainingError
    from megatron_lite.utils.errors import UserError as UserError
else:

    def __getattr__(name: str) -> object:
        import importlib

        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
