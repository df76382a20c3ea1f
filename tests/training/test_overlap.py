"""Which collectives a step makes, and what runs while they do."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite import register_block_type
from megatron_lite.config import load_config
from megatron_lite.model.build import declare
from megatron_lite.model.initialization import ones
from megatron_lite.model.linear import ColumnLinear, RowLinear, matrix_flops
from megatron_lite.model.norms import Norm
from megatron_lite.training.engine import deepspeed_config
from megatron_lite.training.engine.deepspeed_config import engine_config, obstacle_to_overlap
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.startup import open_trainer
from megatron_lite.utils.notices import notices_so_far
from tests.ranks import train_each
from tests.support import on_ranks, series, train_here, write_config

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TP2 = {"model_parallel_size": 2, "train_micro_batch_size_per_gpu": 4}  # two micro-batches of 64 tokens
SP = TP2 | {"sequence_parallel": True}
RECOMPUTE = {"checkpoint_activations": True}
SELECTIVE = RECOMPUTE | {"checkpoint_selectively": True}
FLOAT8 = {"float8_recipe": "rowwise", "float8_emulate": True}
BF16 = {"precision": "bfloat16", "force_precision": True}
WIDE_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **options}}


class Timeline(TorchDispatchMode):
    """Matmuls by the shape of their result, and one group's sums by their size, in the order in which they happen."""

    def __init__(self, group):
        super().__init__()
        self.group, self.events = group, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.mm.default:
            self.events.append(("matmul", *result.shape))
        return result

    def watching(self, name):
        collective, events = getattr(dist, name), self.events

        class Work:
            def __init__(self, work):
                self.wait = lambda: (events.append(("wait",)), work.wait())

        def watched(*tensors, group=None, async_op=False, **options):
            work = collective(*tensors, group=group, async_op=async_op, **options)
            if group is not self.group:
                return work
            events.append((f"start {name}" if async_op else name, tensors[-1].numel()))
            return Work(work) if async_op else work

        return patch.object(dist, name, watched)


def first_step(config):
    """The tensor group's timeline of the forward and backward passes, and the gradients that they leave."""
    forward_backward, gradients = Engine.forward_backward, {}

    def watched(engine, batch):
        with timeline, timeline.watching("all_reduce"), timeline.watching("reduce_scatter_tensor"):
            forward_backward(engine, batch)
        gradients.update({name: each.gradient().clone() for name, each in engine.zero_shards.items() if each.gradient})

    with open_trainer(load_config(config), CPU, lambda: None) as trainer:
        timeline = Timeline(trainer.engine.mesh.tp.handle)
        with patch.object(Engine, "forward_backward", watched):
            trainer.train_step()
    return timeline.events, gradients


def check_timelines(configs):
    stream = 64 * 32
    for name, config in configs.items():
        events, gradients = first_step(config)
        with patch.object(ColumnLinear, "from_stream", lambda layer, x: layer(layer.tp.copy_to_region(x))):
            serial_events, serial_gradients = first_step(config)
        torch.testing.assert_close(gradients, serial_gradients, msg=lambda text, name=name: f"{name}: {text}")

        starts = [index for index, event in enumerate(events) if event[0].startswith("start")]
        start = "start reduce_scatter_tensor" if "sp" in name else "start all_reduce"
        # A rank's rows of the MLP's `up`, of `qkv` and of Mamba's `in_proj`, in each micro-batch.
        rows = [] if "lora" in name else [64, 48, 64] * 2
        expected = [[("matmul", 64, 32), (start, stream), ("matmul", each, 32), ("wait",)] for each in rows]
        assert [events[index - 1 : index + 3] for index in starts] == expected, name

        def sums(events):
            return [(kind.removeprefix("start "), *size) for kind, *size in events if kind not in ("matmul", "wait")]

        assert sums(events) == sums(serial_events), name
        if "sp" in name:
            # Four LayerNorms and two biases, or the adapters' replicated halves at rank 3.
            bucket = 5 * 3 * 32 + 3 * 32 if "lora" in name else 4 * 2 * 32 + 2 * 32
            assert events[-1] == ("all_reduce", bucket), name
            assert events.count(events[-1]) == 1 and ("all_reduce", 32) not in events, name


@pytest.mark.slow
def test_the_input_gradient_is_summed_while_the_weight_gradient_is_computed(tmp_path):
    runs = {
        "tp": TP2,
        "sp": SP,
        "tp-selective": TP2 | SELECTIVE,
        "sp-float8-recomputed": SP | FLOAT8 | RECOMPUTE,
        "sp-lora": SP | {"lora": {"rank": 3, "targets": ["query", "key", "value", "projection", "mlp"]}},
        "sp-zero3": SP | zero(3),  # last, since DeepSpeed replaces F.linear for good
    }
    configs = {name: write_config(tmp_path, name, **keys) for name, keys in runs.items()}
    on_ranks(2, f"{__name__}:check_timelines", configs)


class OwnBlock(nn.Module):
    """Replicated parameters on the stream and in a branch, as they are and derived, and a hook that uses its input."""

    def __init__(self, build):
        super().__init__()
        width = build.config.hidden_size
        self.tp, self.norm = build.tp, Norm(build, width)
        self.gain, self.inner_gain = declare((width,), ones, "norm"), declare((1,), ones, "norm")
        self.up, self.down = ColumnLinear(build, width, width, bias=True), RowLinear(build, width, width, bias=True)
        self.up.register_forward_hook(lambda layer, inputs, y: y * inputs[0].mean(-1, keepdim=True).cos())

    def forward(self, x, context):
        y = self.up.from_stream(self.norm(x) * self.gain.square())
        return x + self.down(y.tanh() * self.tp.all_reduce_grad(self.inner_gain.exp()))

    def flops_per_token(self, seq_length):
        return matrix_flops(self)


def train_with_own_block(configs):
    register_block_type("own", OwnBlock)
    train_each(configs)


def assert_same_as_one_process(folder, ranks, layouts, tolerance=1e-4):
    keys = {"attention_config": ["own", "global"], "pos_emb": "learned", "qk_norm": "head", "train_iters": 3}
    on_ranks(1, f"{__name__}:train_with_own_block", [write_config(folder, "alone", **keys)])
    configs = [write_config(folder, name, **keys | layout) for name, layout in layouts.items()]
    on_ranks(ranks, f"{__name__}:train_with_own_block", configs)
    for name, layout in layouts.items():
        for metric in ("train/lm_loss", "train/grad_norm"):
            expected = pytest.approx(series(folder / "alone", metric), rel=0.02 if "precision" in layout else tolerance)
            assert series(folder / name, metric) == expected, (name, metric)


@pytest.mark.slow
@pytest.mark.wide
def test_replicated_gradients_are_complete_under_each_zero_stage_and_a_pipeline(tmp_path):
    small = {"train_micro_batch_size_per_gpu": 2}
    layouts = {
        "tp": TP2,
        "pipeline": SP | {"pipe_parallel_size": 2},
        "bf16": SP | small | BF16 | WIDE_GRADIENTS | zero(1),
        "offload2": SP | small | zero(2, cpu_offload=True),
        **{f"zero{stage}": SP | small | zero(stage) for stage in range(4)},
        "offload3": SP | small | zero(3, cpu_offload=True),
    }
    assert_same_as_one_process(tmp_path, 4, layouts)


def check_generated_code(configs):
    """Inductor's output, as far as the point at which it would go to the C++ compiler."""
    from torch._inductor.graph import GraphLowering

    modules = []

    def keep_the_code(graph):
        modules.append(graph.codegen()[0].value)
        if len(modules) == 2:
            raise InterruptedError("both passes are generated")
        return SimpleNamespace(call=None, key="", __file__="")

    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._inductor.config.force_disable_caches = True
    GraphLowering.compile_to_module = keep_the_code
    for name, config in configs.items():
        torch._dynamo.reset()
        modules.clear()
        with pytest.raises(Exception, match="both passes are generated"):
            train_each([config])
        pattern = (
            r"^ +(?:\w+ = )?(?:torch.ops._c10d_functional|extern_kernels)\.(all_reduce|reduce_scatter|wait|mm|addmm)"
        )
        order = " ".join(re.findall(pattern, modules[1], re.MULTILINE))
        # Two matmuls for each of four layers, so none is recomputed.
        assert order.count("mm") == 8, (name, order)
        if name == "sp":
            assert order.count("mm reduce_scatter mm wait") == 2, order
        else:  # only the two input gradients are summed, and no result of the forward pass is sent again
            assert order.count("all_reduce") == 2, order


@pytest.mark.slow
@pytest.mark.wide
def test_compiled_code_keeps_that_order_and_its_selected_results(tmp_path):
    keys = {"num_layers": 1, "attention_config": ["global"], "compile": True}
    runs = {"sp": SP, "selective": TP2 | SELECTIVE}
    configs = {name: write_config(tmp_path, name, **keys | each) for name, each in runs.items()}
    on_ranks(2, f"{__name__}:check_generated_code", configs)


def reductions_before_the_backward_pass_ends(configs):
    """With the settings of a GPU. On a CPU DeepSpeed makes the same calls, only on no other stream."""

    def as_for_a_gpu(args, dtype, sizes, device):
        return engine_config(args, dtype, sizes, GPU)

    from deepspeed import comm

    for config in configs:
        events = []

        def noting(collective, events=events):
            return lambda *args, **kwargs: (events.append("reduction"), collective(*args, **kwargs))[1]

        with (
            patch("megatron_lite.training.engine.engine.engine_config", as_for_a_gpu),
            patch.object(deepspeed_config, "SMALLEST_BUCKET", 64),
            open_trainer(load_config(config), CPU, lambda: None) as trainer,
        ):

            def watch(block, inputs, events=events):
                events.clear()
                inputs[0].register_hook(lambda _: events.append("first block done"))

            trainer.engine.model.blocks["0"].register_forward_pre_hook(watch)
            with patch.object(comm, "all_reduce", noting(comm.all_reduce)):
                for _ in range(3):
                    trainer.train_step()
        assert events.index("first block done") >= 4, events


@pytest.mark.slow
@pytest.mark.wide
def test_default_buckets_fill_during_the_backward_pass(tmp_path):
    runs = {f"zero{stage}": zero(stage, overlap_comm=True) for stage in (1, 2)}
    alone = train_here(tmp_path, train_iters=3)
    configs = [write_config(tmp_path, name, train_iters=3, **keys) for name, keys in runs.items()]
    on_ranks(2, f"{__name__}:reductions_before_the_backward_pass_ends", configs)
    for name in runs:
        assert series(tmp_path / name, "train/grad_norm") == pytest.approx(series(alone, "train/grad_norm"), rel=1e-4)


def test_bucket_sizes_follow_the_model():
    def bucket(name, **keys):
        args = load_config(name, keys)
        return engine_config(args, torch.bfloat16, args.batch_sizes(8), GPU)["zero_optimization"]["reduce_bucket_size"]

    parameters = 162_322_944  # Pythia-160M's published count
    assert bucket("pythia-160m") == parameters // 16
    assert bucket("pythia-160m", model_parallel_size=2) == parameters // 32
    assert bucket("pythia-160m", zero_optimization={"stage": 1, "overlap_comm": False}) == parameters
    assert bucket("pythia-160m", zero_optimization={"stage": 1, "reduce_bucket_size": 7}) == 7


@pytest.mark.parametrize(
    ("keys", "ranks", "why"),
    [
        ({}, 2, None),
        ({"pipe_parallel_size": 2}, 4, "pipeline"),
        ({}, 1, "only one data-parallel rank"),
        ({"precision": "fp32"} | zero(0, overlap_comm=True), 2, "needs ZeRO stage"),
        (WIDE_GRADIENTS, 2, "grad_accum_dtype"),
        (WIDE_GRADIENTS | zero(2, overlap_comm=True), 2, None),
    ],
)
def test_where_overlap_comm_has_no_effect(tmp_path, keys, ranks, why):
    args = load_config(write_config(tmp_path, **{"precision": "bfloat16"} | zero(1, overlap_comm=True) | keys))
    dtype, sizes = torch.float32 if args.precision.format == "fp32" else torch.bfloat16, args.batch_sizes(ranks)
    obstacle = obstacle_to_overlap(args, dtype, sizes.dp_size, GPU)
    assert obstacle is None if why is None else why in obstacle
    assert engine_config(args, dtype, sizes, GPU)["zero_optimization"]["overlap_comm"] == (why is None)


@pytest.mark.parametrize("asked", [True, False])
def test_dropping_overlap_comm_is_announced(tmp_path, asked):
    train_here(tmp_path, train_iters=1, **zero(1, **{"overlap_comm": True} if asked else {}))
    assert any("zero_optimization.overlap_comm" in each for each in notices_so_far()) == asked
