"""Train one width with the real trainer, and watch the activations on one fixed batch."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config import NeoXArgs
from megatron_lite.model import LanguageModel
from megatron_lite.model.layer import DecoderLayer
from megatron_lite.monitoring.callbacks import callbacks_suspended
from megatron_lite.training.startup import open_trainer
from megatron_lite.utils.errors import TrainingError
from megatron_lite.utils.notices import logger, notice, say
from megatron_lite.verification.coordinates.verdict import Coordinates

_WATCHED_LENGTH = 128  # the logits of these are kept whole


def measure(args: NeoXArgs, device: torch.device, repeat: int) -> dict[str, Coordinates]:
    """By the activation's name. If training diverges, the steps from there on are NaN."""
    width = args.model.hidden_size
    seed = (args.run.seed if args.run.init_seed is None else args.run.init_seed) + repeat
    say(f"training at width {width:,}" + " with another seed, since the result is close" * bool(repeat))
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="megatron-lite-"))
        stack.enter_context(callbacks_suspended())
        args = args.with_keys(log_dir=scratch, init_seed=seed)
        with _quietly():
            trainer = stack.enter_context(open_trainer(args, device, lambda: None, is_trial=True))
        job, model = trainer.job, trainer.engine.model
        tokens = torch.tensor(job.train.rows(0, job.sizes.micro).tokens[:, :-1][:, :_WATCHED_LENGTH], device=device)
        first = _activations(model, tokens)
        found = {name: Coordinates(*np.full((2, job.total_steps + 1), math.nan)) for name in first}
        for step in range(job.total_steps + 1):
            try:
                with _quietly():
                    if step:
                        trainer.train_step()
            except TrainingError as error:
                notice(f"at width {width:,}: {error}")
                break
            for name, values in (_activations(model, tokens) if step else first).items():
                found[name].size[step], found[name].change[step] = _rms(values), _rms(values - first[name])
    return found


@torch.no_grad()
def _activations(model: LanguageModel, tokens: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        found[name] = output.clone()

    with ExitStack() as hooks:
        for name, module in _watched(model):
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        found["logits"] = model.eval()(tokens)
    model.train()
    return found


def _watched(model: LanguageModel) -> Iterator[tuple[str, nn.Module]]:
    """Each branch before it joins the residual stream, where a larger one would hide it."""
    assert model.embedding is not None
    yield "embedding", model.embedding
    for (depth, layer), spec in zip(model.blocks.items(), model.config.layers, strict=True):
        if isinstance(layer, DecoderLayer):
            yield from ((f"layer {depth}, {half.name}", module) for half, module in layer.sublayers())
        else:
            yield f"layer {depth}, {spec.name}", layer


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


@contextmanager
def _quietly() -> Iterator[None]:
    """The trainer's messages would be about a config that the user did not write."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
