"""From a checkpoint to a transformers folder with its own code."""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import Weights, stored_model
from megatron_lite.config.model import ModelConfig
from megatron_lite.interop.classifier import classifier_keys, compare_scores
from megatron_lite.interop.comparison import compare_logits, import_transformers
from megatron_lite.interop.folding import Folding
from megatron_lite.interop.hf_output import in_dtype, write_export
from megatron_lite.interop.remote_code.folder import CLASSIFIER_CLASS, CODE_FILE, MODEL_CLASS, PREFIX, their_keys
from megatron_lite.interop.remote_code.source import model_code
from megatron_lite.model import Build, LanguageModel
from megatron_lite.utils.errors import ConfigError


def export_with_code(checkpoint: Checkpoint, out: Path, dtype: torch.dtype | None = None, check: bool = True) -> str:
    """Returns the name of the class. Tensors that stay in fp32 in a 16-bit model are written as they were stored."""
    config, stored = stored_model(checkpoint)
    if own := sorted(config.registered_types):
        raise ConfigError(
            f"{checkpoint.path} cannot be exported: --remote-code copies the code of built-in layer types only, and "
            f"'{own[0]}' is a plugin's. megatron_lite.load_model gives the model as a PyTorch module"
        )
    folding = Folding(config)
    config, stored = folding.plain, folding.fold(stored)
    specs, cast, code = LanguageModel(Build(config)).specs, in_dtype(stored, dtype), model_code(config)

    def weights(name: str) -> Tensor:
        return stored(name) if specs[name].fp32 else cast(name)

    tensors = ((PREFIX + name, weights(name)) for name in specs)
    compare = partial(_compare, folding.trained, folding.unfold(weights)) if check else None
    keys = their_keys(config, code)
    keys |= classifier_keys(checkpoint, config.score_head_size) if config.score_head_size else {}
    write_export(checkpoint, out, keys, weights, tensors, compare, texts={CODE_FILE: code.text})
    return keys["architectures"][0]


def _compare(config: ModelConfig, weights: Weights, folder: Path) -> None:
    """Run the file that was just written. `trust_remote_code` would leave a copy of it in the user's cache."""
    import_transformers("comparing the logits (--no-check skips that)")
    name = CODE_FILE.removesuffix(".py")
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(folder / CODE_FILE)
    try:
        exec(compile((folder / CODE_FILE).read_bytes(), module.__file__, "exec"), vars(module))
        compare_logits(config, weights, folder, model_class=getattr(module, MODEL_CLASS))
        if config.score_head_size:
            compare_scores(config, weights, folder, getattr(module, CLASSIFIER_CLASS))
    finally:
        del sys.modules[name]
