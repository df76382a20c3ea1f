"""Faults that a cluster could have, planted from outside the product. Each takes a `pytest.MonkeyPatch`."""

import os
import signal
import time
from dataclasses import replace

import torch

from megatron_lite.checkpoint import WEIGHT, Checkpoint
from megatron_lite.data.samples import Rows
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.tensor import TensorParallel
from megatron_lite.training import batches, trainer
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.engine.weight_average import WeightAverage
from megatron_lite.training.objectives import language_model
from megatron_lite.training.optim import muon, optimizers
from megatron_lite.verification import sizing


def scale_gradient(x, factor):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * factor)
    return x


def _spoil_kernel(patch, operation, spoiled):
    """Every backend of the operation but the reference."""
    select = KernelSelector.select

    def select_spoiled(self, name, *arguments, **needs):
        kernel = select(self, name, *arguments, **needs)
        is_spared = name != operation or kernel is OPERATIONS[name].reference
        return kernel if is_spared else lambda *inputs, **named: spoiled(kernel, *inputs, **named)

    patch.setattr(KernelSelector, "select", select_spoiled)


def _spoil_decay_gradient(patch, factor):
    """That of Mamba-2's `A`, a few small numbers that hardly show in the gradient norm."""
    _spoil_kernel(
        patch, "ssd", lambda ssd, x, dt, A, *rest, **named: ssd(x, dt, scale_gradient(A, factor), *rest, **named)
    )


def kernel_gradient_one_percent_off(patch):
    _spoil_decay_gradient(patch, 1.01)


def kernel_gradient_doubled(patch):
    _spoil_decay_gradient(patch, 2.0)


def kernel_gradient_not_finite(patch):
    _spoil_decay_gradient(patch, torch.nan)


def kernel_output(patch):
    _spoil_kernel(patch, "attention", lambda attend, q, k, v, **named: attend(q, k, v * 1.01, **named))


def kernel_input_gradient(patch):
    _spoil_kernel(patch, "attention", lambda attend, q, k, v, **named: attend(q, k, scale_gradient(v, 0.5), **named))


def all_reduce_of_a_gradient_left_out(patch):
    """Outside `mamba_inner`, `x_proj` sums its result over the tensor-parallel ranks, and must sum the gradient too."""
    all_reduce = TensorParallel.all_reduce
    patch.setattr(TensorParallel, "all_reduce", lambda self, x: x + (all_reduce(self, x.detach()) - x.detach()))


def convolution_stops_at_the_cut(patch):
    before = ContextParallel.tokens_before
    patch.setattr(ContextParallel, "tokens_before", lambda self, x, count: 0 * before(self, x, count))


def copy_on_another_rank(patch):
    """A replicated parameter gets a wrong gradient, on a rank that does not own it."""
    forward_backward = Engine.forward_backward

    def spoiled(self, batch):
        forward_backward(self, batch)
        if self.mesh.tp.rank == 1 and (shard := self.zero_shards.get("blocks.2.norm.weight")):
            shard.gradient().neg_()

    patch.setattr(Engine, "forward_backward", spoiled)


def adapter_gradient(patch):
    """While an adapter's B is zero, so is the gradient of its A."""
    load = Engine.load

    def spoiled(self, source):
        load(self, source)
        if not hasattr(self, "is_spoiled"):
            self.is_spoiled = self.model.weights["blocks.1.attention.out.lora.0.A"].register_hook(torch.neg)

    patch.setattr(Engine, "load", spoiled)


def weight_decay_left_out(patch):
    update_all = optimizers.AdamW.update_all

    def spoiled(self, weights, states, divisor, step):
        update_all(self, weights, states, divisor, step._replace(weight_decay=0.0))

    patch.setattr(optimizers.AdamW, "update_all", spoiled)


def working_weights_stale(patch):
    step = Engine.step

    def spoiled(self, update):
        weight = self.model.weights["blocks.1.mlp.down.weight"]
        before = weight.detach().clone()
        step(self, update)
        weight.data.copy_(before)

    patch.setattr(Engine, "step", spoiled)


def moments_lost_on_resuming(patch):
    read_into = Checkpoint.read_into

    def spoiled(self, name, kind, block):
        read_into(self, name, kind, block)
        if name == "blocks.1.mlp.up.weight" and kind != WEIGHT:
            block.data.zero_()

    patch.setattr(Checkpoint, "read_into", spoiled)


def dropout_not_repeated(patch):
    to_device, seeds = trainer.BatchLoader.to_device, iter(range(100))

    def spoiled(self, batch, seed):
        return to_device(self, batch, seed and next(seeds))

    patch.setattr(trainer.BatchLoader, "to_device", spoiled)


def slow_machine(patch):
    patch.setitem(sizing._SPEEDS, "cpu", sizing._SPEEDS["cpu"]._replace(flops=1.0))


def killed_after_saving(patch):
    """Rank 0 is left waiting for rank 1, and never gets to tidy up."""

    def go_no_further(self):
        save(self)
        time.sleep(600) if torch.distributed.get_rank() == 0 else os.kill(os.getpid(), signal.SIGKILL)

    save = trainer.Trainer.save
    patch.setattr(trainer.Trainer, "save", go_no_further)


def muon_one_iteration_short(patch):
    orthogonalise = muon.orthogonalise
    patch.setattr(muon, "orthogonalise", lambda x, coefficients, steps, dtype: orthogonalise(x, coefficients, 4, dtype))


def rows_cut_at_the_start(patch):
    cut = batches.truncated
    patch.setattr(
        batches, "truncated", lambda rows, length: cut(Rows(*(each[:, 16 - length :] for each in rows)), length)
    )


def average_lags(patch):
    update = WeightAverage.update
    patch.setattr(WeightAverage, "update", lambda self, share: update(self, 0.99 * share))


def future_targets_cross_documents(patch):
    shift = language_model.future_targets

    def spoiled(batch, heads):
        return shift(replace(batch, documents=torch.zeros_like(batch.documents)), heads)

    patch.setattr(language_model, "future_targets", spoiled)


def rates_without_mup(patch):
    from megatron_lite.training.engine import engine

    real = engine.param_groups
    patch.setattr(engine, "param_groups", lambda *given: [each | {"lr_multiplier": 1.0} for each in real(*given)])
