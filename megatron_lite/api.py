"""The Python API. Its names are imported from `megatron_lite` itself."""

import os
from pathlib import Path

import torch

from megatron_lite import training
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import plain_model, stored_model
from megatron_lite.config import NeoXArgs
from megatron_lite.data import Tokenizer
from megatron_lite.data import load_tokenizer as read_tokenizer
from megatron_lite.data.documents import TokenDocuments, open_documents
from megatron_lite.launch import launch
from megatron_lite.launch.alone import as_only_rank
from megatron_lite.launch.identity import given_identity
from megatron_lite.launch.rules import check_job
from megatron_lite.model import Build, LanguageModel
from megatron_lite.plugins.loading import without_plugin
from megatron_lite.plugins.registry import LAYER_KINDS, Registration
from megatron_lite.surgery.saving import write_model
from megatron_lite.training.job import with_vocabulary
from megatron_lite.utils.errors import CheckpointError, ConfigError, TrainingError, UserError
from megatron_lite.utils.notices import notice
from megatron_lite.verification.coordinates import check_coordinates

PathLike = str | os.PathLike[str]
Device = str | torch.device

_SOURCE = "_made_from"  # on a model: its checkpoint's folder, or its config as JSON


def build_model(config: NeoXArgs, device: Device = "cpu", dtype: torch.dtype = torch.float32) -> LanguageModel:
    """The config's model with the initial values that training would give it, as an `nn.Module` in training mode."""
    if config.model.padded_vocab_size is None:
        config = with_vocabulary(config, read_tokenizer(config.tokenizer, demo=config.data.is_demo))
    declared = LanguageModel(Build(config.model))
    seed = config.run.seed if config.run.init_seed is None else config.run.init_seed
    model = plain_model(config.model, lambda name: declared.initial_values(name, seed), torch.device(device), dtype)
    vars(model)[_SOURCE] = config.to_json()
    return model.train()


def load_model(
    checkpoint: PathLike, device: Device = "cpu", dtype: torch.dtype = torch.float32, *, ema: bool = False
) -> LanguageModel:
    """A checkpoint's model, whatever layout saved it, as an `nn.Module` in evaluation mode.

    With `ema`, it has the running average of the weights.
    """
    opened = Checkpoint.open(checkpoint, ema)
    model = plain_model(*stored_model(opened), torch.device(device), dtype)
    vars(model)[_SOURCE] = opened.path.resolve()
    return model


def save_model(model: LanguageModel, folder: PathLike, tokenizer: Tokenizer | None = None) -> None:
    """Write a model of `load_model` or `build_model` to a new folder, as a checkpoint of weights alone.

    It gets the tokenizer of the model's checkpoint or config, unless one is given.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"save_model takes a model of load_model or build_model, not a {type(model).__name__}")
    source, prepend_bos = vars(model).get(_SOURCE), None
    if isinstance(source, str):
        config = NeoXArgs.from_json(source)
        prepend_bos = config.data.prepend_bos
        tokenizer = tokenizer or (read_tokenizer(config.tokenizer) if config.tokenizer.is_set else None)
    elif source is not None and source.exists():
        checkpoint = Checkpoint.open(source)
        prepend_bos, tokenizer = checkpoint.config.get("prepend_bos"), tokenizer or checkpoint.load_tokenizer()
    if tokenizer is None:
        notice(f"{folder} gets no tokenizer, so it cannot generate or be evaluated. To give one, pass `tokenizer`")
    write_model(model, Path(folder).expanduser(), tokenizer, prepend_bos)


def open_tokens(path: PathLike, eod_id: int | None = None, dtype: str | None = None) -> TokenDocuments:
    """Token files, named as in `data_path`, as a sequence of documents.

    `eod_id` finds the documents of files without an index, and `dtype` is for those without a header.
    """
    return open_documents(os.path.expanduser(path), eod_id, dtype)


def load_tokenizer(checkpoint: PathLike) -> Tokenizer:
    if (tokenizer := Checkpoint.open(checkpoint).load_tokenizer()) is None:
        raise CheckpointError(f"{checkpoint} holds no tokenizer. Import the model again, with --tokenizer")
    return tokenizer


def train(config: NeoXArgs, nproc: int | None = None) -> None:
    """Do what `megatron-lite train` does, and return when the run has finished or was asked to stop.

    New processes get the plugins, but not what the calling script registered itself. A run that uses any of that
    trains in this very process: alone, or as one of the ranks that torchrun or srun has started.
    """
    identity = given_identity() if nproc is None else None
    is_a_rank = identity is not None and identity.world_size > 1
    if not is_a_rank and config.coordinates.coord_check:
        if not check_coordinates(config, nproc):
            raise TrainingError("the coordinate check failed, as shown above")
    elif not is_a_rank and (local := _registered_here(config)):
        if nproc not in (None, 1):
            raise ConfigError(
                f"new processes would not have the {local[0].kind} '{local[0].name}'. Register it in a file that you "
                f"give to load_plugin, or run: torchrun --nproc-per-node {nproc} YOUR_SCRIPT.py"
            )
        _train_alone(config)
    elif code := launch(lambda: config, nproc, "megatron_lite.training:train"):
        raise (UserError if code == 2 else TrainingError)("training failed, for the reason shown above")


def _registered_here(config: NeoXArgs) -> list[Registration]:
    """Those that the run may use."""
    return [
        each
        for each in without_plugin()
        if each.kind not in LAYER_KINDS
        or each.name in config.model.registered_types
        or any(config.is_set(key) for key in each.keys)
    ]


def _train_alone(config: NeoXArgs) -> None:
    check_job(config, 1, is_cluster_job=False)
    with as_only_rank(config) as device:
        training.train(config, device)
