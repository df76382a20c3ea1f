"""Take a config's micro-batches through the trainer's own model, kernels and batches, on the fake GPU."""

import itertools
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take fake tensors
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_lite.checkpoint.model import plain_model
from megatron_lite.config import load_config
from megatron_lite.data.samples import Rows
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.steps import StaticSteps
from megatron_lite.kernels import KernelSelector, selector, tuning
from megatron_lite.kernels.comparison import results_and_gradients
from megatron_lite.model import LanguageModel
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.training import assembly
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.engine.runners import StageModule
from megatron_lite.training.objectives import build_objective
from megatron_lite.training.passes import Pass
from tests.rehearsal.fake_gpu import DEVICE, fake_gpu
from tests.rehearsal.launches import SHARED_MEMORY, compiling_launches

VENDORS = ("causal_conv1d", "flash_attn", "liger_kernel", "mamba_ssm")
SWITCHES = ("compile", "document_masking", "checkpoint_activations")
EVERY_VARIANT = [dict(zip(SWITCHES, on, strict=True)) for on in itertools.product((False, True), repeat=len(SWITCHES))]


def two_layers(config, keys):
    """The config with one layer of each of its types, and at least two."""
    args = load_config(config, keys)
    depths = sorted({args.model.first_like(depth) for depth in range(args.model.num_layers)})
    return args.with_keys(
        **args.model.keys_for_layers(depths if len(depths) > 1 else depths * 2),
        padded_vocab_size=args.model.padded_vocab_size or 512,
        pipe_parallel_size=None,
        expert_parallel_size=None,  # its exchange reads the counts on the host
    )


class SelfTestFailure(BaseException):
    """Not an `Exception`, for which the selector would pass on to the next backend."""


def _self_test_without_values(done, kernel, reference, arguments):
    if (call := repr((kernel, arguments))) not in done:  # a fake tensor shows its shape and dtype
        try:
            with mock.patch.object(tuning, "fastest", side_effect=AssertionError("a self-test would be timed")):
                results_and_gradients(kernel, arguments)
        except Exception as error:
            raise SelfTestFailure from error
        done.add(call)
    return {"output": 0.0}


def _every_candidate(key, candidates, run):
    for candidate in candidates:
        run(candidate)
    return candidates[0]


def _without_generating_code(compile, function, options=None, **settings):
    """Inductor's decompositions and its choice of what the backward pass recomputes, but none of its own kernels."""
    return compile(function, backend="aot_eager_decomp_partition", **settings)


@contextmanager
def rehearsal(capabilities=tuple(SHARED_MEMORY), ranks=1):
    """Yields the fake GPU, and the binaries of what is launched on it. This process is the first of `ranks`."""
    torch.compiler.reset()
    for name in VENDORS:  # their binaries take no fake tensors, so it is as after a plain `pip install`
        sys.modules.setdefault(name, None)
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        self_test = partial(_self_test_without_values, set())
        stack.enter_context(mock.patch.object(selector, "errors_against_reference", self_test))
        stack.enter_context(mock.patch.object(selector, "triton_problem", lambda: None))
        stack.enter_context(mock.patch.object(tuning, "fastest", _every_candidate))
        stack.enter_context(mock.patch.object(torch, "compile", partial(_without_generating_code, torch.compile)))
        yield stack.enter_context(fake_gpu()), stack.enter_context(compiling_launches(capabilities))


def _rows(seq_length, first, count):
    """Every micro-batch has other documents, and another number of them."""
    starts = np.random.default_rng(first).random((count, seq_length)) < (2 + first / count) / seq_length
    tokens = np.zeros((count, seq_length + 1), np.int64)
    return Rows(tokens, tokens[:, 1:].copy(), starts.cumsum(1).astype(np.int32))


def train(gpu, args, with_loss=True):
    """A micro-batch forward and backward, and one more forward. Returns the choices of backend."""
    sizes = args.batch_sizes(dist.get_world_size())._replace(accumulation=2)
    with mock.patch.object(assembly, "Engine", lambda args, model, mesh, *others: (model, mesh)):
        (model, mesh), kernels = assembly.assemble(args, sizes, DEVICE, None)
    gpu.allocate(model, assembly.working_dtype(args, DEVICE))
    stage = StageModule(model, cp := ContextParallel(mesh.cp))
    if not with_loss:  # as on a pipeline stage before the last
        model.head = None
    objective = build_objective(args)
    loader = BatchLoader(SimpleNamespace(rows=partial(_rows, sizes.seq_length)), sizes, objective, 0, 0, DEVICE)

    with gpu.without_waiting():
        local, engine = loader.load(0), SimpleNamespace(device=DEVICE, mesh=mesh)
        forward = Pass(engine, objective, loader.to_device(local, seed=1))
        forward.weigh_for_training(sizes, 1.0, local.divisor)
        first, second = forward.micro_batches
        stage.contexts.extend([first.context, second.context])
        output = stage(first.data.tokens)
        output.backward(torch.ones_like(output))
        if args.kernels.compile:
            with torch.compiler.set_stance("fail_on_recompile"):
                model.transform(cp.own_tokens(second.data.tokens), second.context.sharded(cp))
        elif with_loss:
            with torch.no_grad():
                stage.eval()(second.data.tokens)
    missing = [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]
    assert not missing, f"no gradient reaches {missing}"
    return kernels.choices


def rehearse(config, keys=None, variants=EVERY_VARIANT, capabilities=tuple(SHARED_MEMORY)):
    """Returns the choices of backend, and a `Binary` for each specialisation and GPU."""
    args, choices = two_layers(config, keys or {}), []
    with rehearsal(capabilities, args.layout.ranks_per_sample) as (gpu, binaries):
        for variant in variants:
            # No switch reaches the head, which is the slowest part to fake: it runs with all off and with all on.
            with_loss = variant in (variants[0], variants[-1])
            try:
                choices += [each for each in train(gpu, args.with_keys(**variant), with_loss) if each not in choices]
            except (Exception, SelfTestFailure) as error:
                error.add_note(f"while rehearsing {config} with {variant}")
                raise
    return choices, list(binaries.values())


def rehearse_decoding(config, keys=None, capabilities=tuple(SHARED_MEMORY)):
    """Prompts of unequal length, and then the steps that a CUDA graph would capture. Returns as `rehearse` does."""
    args = two_layers(config, keys or {})
    dtype, chosen = assembly.working_dtype(args, DEVICE), KernelSelector.select
    with rehearsal(capabilities) as (gpu, binaries), torch.no_grad():
        with (
            mock.patch.multiple(LanguageModel, allocate=mock.DEFAULT, fill=mock.DEFAULT),
            mock.patch.object(KernelSelector, "select", autospec=True, side_effect=chosen) as select,
        ):
            model = plain_model(args.model, None, DEVICE, dtype)
        gpu.allocate(model, dtype)
        graphs = SimpleNamespace(warm_up=lambda step: step(), captured=lambda step: step)
        steps = StaticSteps(Predictor(model), graphs, [[1] * 37, [1] * 5, [1] * 20], max_tokens=50)
        logits = steps.start()
        with gpu.without_waiting():
            logits = steps.advance(logits.argmax(-1))
            warm = len(binaries)
            steps.advance(logits.argmax(-1))
        assert len(binaries) == warm, "a kernel would be compiled during the capture"
    return select.call_args.args[0].choices, list(binaries.values())
