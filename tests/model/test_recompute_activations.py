"""Recomputing the outputs of norms and activation functions frees them, and changes no gradient."""

import weakref

import pytest
import torch

from megatron_lite import build_model, load_config
from megatron_lite.model.activations import Activation
from megatron_lite.model.norms import Norm
from megatron_lite.model.recompute_activations import recompute_activations

MODEL = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "padded_vocab_size": 32}


def gradients_and_kept_outputs(keys, recompute, changes_in_place=False):
    args = load_config([], MODEL | {"max_position_embeddings": 8} | keys)
    model, outputs = build_model(args), []
    if recompute:
        recompute_activations(model, args.kernels)
    for module in model.blocks.modules():
        if isinstance(module, Norm | Activation):
            module.register_forward_hook(lambda _, __, y: outputs.append(weakref.ref(y.untyped_storage())))
    if changes_in_place:
        model.blocks["0"].mlp.down.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    loss = model(torch.arange(16).view(2, 8)).square().mean()
    kept = sum(output() is not None for output in outputs)
    return torch.autograd.grad(loss, list(model.parameters())), kept


@pytest.mark.parametrize(
    ("keys", "outputs"),
    [({}, 6), ({"gpt_j_residual": True, "gpt_j_tied": True}, 4), ({"activation": "geglu", "ffn_hidden_size": 24}, 6)],
)
def test_outputs_are_freed_and_gradients_are_the_same_bit_for_bit(keys, outputs):
    (expected, kept_before), (found, kept) = (gradients_and_kept_outputs(keys, each) for each in (False, True))
    assert (kept_before, kept) == (outputs, 0)
    assert all(map(torch.equal, found, expected))


def test_an_output_that_was_changed_in_place_is_kept():
    (expected, _), (found, kept) = (gradients_and_kept_outputs({}, each, True) for each in (False, True))
    assert kept == 1 and all(map(torch.equal, found, expected))
