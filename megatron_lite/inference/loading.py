"""From a config's `load` to a model that is ready to use, in this one process."""

from pathlib import Path
from typing import NamedTuple

import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.folder import is_step_folder, step_name
from megatron_lite.checkpoint.model import DTYPES, Weights, plain_model, stored_model
from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import ModelConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.data.tokenizers import set_chat_template
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.text import Codec
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.matmul import set_tf32
from megatron_lite.model import LanguageModel
from megatron_lite.utils.errors import CheckpointError, ConfigError
from megatron_lite.utils.notices import notice


class Loaded(NamedTuple):
    checkpoint: Checkpoint
    predictor: Predictor
    codec: Codec


def load(args: NeoXArgs) -> Loaded:
    """The model and the tokenizer are the checkpoint's. A config that describes another model is refused."""
    checkpoint = _open(args)
    config, weights = stored_model(checkpoint)
    if args.has_model:
        _check_same_model(args.inheriting_from(checkpoint.config).model, config, checkpoint)
    tokenizer = checkpoint.load_tokenizer() or (load_tokenizer(args.tokenizer) if args.tokenizer.is_set else None)
    if tokenizer is None:
        raise CheckpointError(f"{checkpoint.path} holds no tokenizer. Import the model again, with --tokenizer")
    if args.tokenizer.chat_template is not None:
        set_chat_template(tokenizer, args.tokenizer.chat_template)
    if tokenizer.vocab_size > config.vocab_size:
        raise ConfigError(f"the tokenizer has more ids than the model in {checkpoint.path}. Name the one that it had")
    if config.score_head_size:
        notice(
            f"{checkpoint.path} is a reward model. Its training changed the layers under the language-model head, so "
            "text and losses from that head mean little. For its scores, export it"
        )

    device = _device(args)
    set_tf32(args.precision.allow_tf32)
    _name_unused_keys(args)
    model = _model(config, weights, device, _dtype(args, device), args.kernels.kernel_backends)
    predictor = Predictor(model, args.evaluation.inference_batch_tokens)
    return Loaded(checkpoint, predictor, Codec(tokenizer, checkpoint.config.get("prepend_bos")))


def _name_unused_keys(args: NeoXArgs) -> None:
    """Give a notice of training-only keys, which a config shared with training often has."""
    asked = {
        "compile": args.kernels.compile,
        "float8_recipe": args.precision.float8_recipe,
        "model_parallel_size": args.layout.tensor_size > 1,
        "pipe_parallel_size": args.layout.pipe_size > 1,
        "context_parallel_size": args.layout.context_size > 1,
        "expert_parallel_size": args.layout.expert_size > 1,
        "env": args.launch.env,
    }
    if unused := [key for key, value in asked.items() if value]:
        notice(f"only training uses {', '.join(unused)}. Generation and evaluation go on without")


def _model(
    config: ModelConfig, weights: Weights, device: torch.device, dtype: torch.dtype, backends: dict[str, str]
) -> LanguageModel:
    KernelSelector(device, dtype, forced=backends)  # a misspelt name is an error
    try:
        return plain_model(config, weights, device, dtype, backends)
    except ConfigError as error:
        if not backends:
            raise
        # A choice made for training may not suit this device, this precision or padded prompts.
        notice(f"kernel_backends is set aside, and the fastest backends are used. {error}")
        return plain_model(config, weights, device, dtype, {})


def _open(args: NeoXArgs) -> Checkpoint:
    folder, step, ema = args.checkpoint.load, args.checkpoint.iteration, args.evaluation.use_ema
    if folder is None:
        raise ConfigError("`load` is not set, so there is no model to use. Add --set load=FOLDER")
    if step is None:
        return Checkpoint.open(folder, ema)
    checkpoint = Checkpoint.open(folder if is_step_folder(Path(folder)) else Path(folder) / step_name(step), ema)
    if checkpoint.step != step:
        raise ConfigError(f"load is step {checkpoint.step} ({folder}), but iteration is {step}. Remove iteration")
    return checkpoint


def _check_same_model(given: ModelConfig, stored: ModelConfig, checkpoint: Checkpoint) -> None:
    now = given.function() | {"padded_vocab_size": given.padded_vocab_size or stored.vocab_size}
    if changes := [f"{key} is {value} there" for key, value in stored.function().items() if now.get(key) != value]:
        raise ConfigError(
            f"{checkpoint.path} holds another model than the config's: {'; '.join(changes)}. "
            "Leave the model's config out, since the checkpoint has its own"
        )


def _device(args: NeoXArgs) -> torch.device:
    if args.launch.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device is cuda, but torch finds no GPU. Set device: auto to use the CPU")
    return torch.device("cuda" if args.launch.device != "cpu" and torch.cuda.is_available() else "cpu")


def _dtype(args: NeoXArgs, device: torch.device) -> torch.dtype:
    precision = args.precision
    if device.type == "cpu" and precision.format != "fp32" and not precision.force_precision:
        notice(f"{precision.format} is slow on a CPU, so the model runs in fp32. Set force_precision: true to keep it")
        return torch.float32
    return DTYPES[precision.format]
