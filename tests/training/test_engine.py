"""Keys that change memory, speed or number formats, and must not be ignored for leaving the losses alone."""

import gc
import os
import re
import weakref
from itertools import groupby
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import load_config
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.model.activation_checkpointing import SAVED_OPERATORS, checkpointed
from megatron_lite.model.ffn.mlp import MLP
from megatron_lite.parallel.mesh import GROUP_TIMEOUT
from megatron_lite.parallel.tensor import TensorParallel
from megatron_lite.training.engine.param_groups import ShardOptimizer
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.optimizers import Update
from megatron_lite.training.startup import open_trainer
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.notices import notices_so_far
from tests.support import ROOT, on_ranks, python, run_record, series, train_here, write_config

BF16 = {"precision": "bf16", "force_precision": True}


@pytest.fixture
def observe(tmp_path, monkeypatch):
    """Train one step, and return what `look` makes of the trainer and the step."""

    def run(look, **keys):
        seen, step = [], Trainer.train_step
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "train_step", lambda trainer: seen.append(look(trainer, lambda: step(trainer))))
            train_here(tmp_path, **{"train_iters": 1} | keys)
        return seen[0]

    return run


def deepspeed_engine(trainer, step):
    step()
    return trainer.engine._runner.engine


def test_engine_keys_reach_deepspeed(observe):
    tuning = {
        "allgather_partitions": False,
        "allgather_bucket_size": 2000,
        "reduce_bucket_size": 3000,
        "reduce_scatter": False,
        "contiguous_gradients": False,
        "sub_group_size": 4000,
        "stage3_prefetch_bucket_size": 500,
        "stage3_max_live_parameters": 600,
        "stage3_max_reuse_distance": 700,
    }
    offload = {"device": "cpu", "pin_memory": False}
    engine = observe(
        deepspeed_engine,
        zero_optimization={"stage": 3, "offload_optimizer": offload, "offload_param": offload, **tuning},
        deepspeed_extra_args={"steps_per_print": 77},
        fp32_allreduce=True,
        data_types={"grad_accum_dtype": "fp32"},
        bf16={"enabled": True},
        force_precision=True,
    )
    config = engine._config.zero_config
    assert {key: getattr(config, key.removeprefix("stage3_")) for key in tuning} == tuning
    assert (config.stage, engine.optimizer.offload_optimizer, engine.steps_per_print()) == (3, True, 77)
    assert engine.optimizer.offload_param
    assert (engine.communication_data_type, *engine.get_data_types()) == (torch.float32, torch.bfloat16, torch.float32)


def test_keys_that_only_a_gpu_heeds(tmp_path):
    from megatron_lite.training.engine.deepspeed_config import engine_config

    zero = {"stage": 2, "overlap_comm": True, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    args = load_config(write_config(tmp_path, zero_optimization=zero))
    config = engine_config(args, torch.float16, args.batch_sizes(2), torch.device("cuda"))["zero_optimization"]
    assert (config["overlap_comm"], config["offload_optimizer"]["pin_memory"]) == (True, True)
    for allowed in (True, False):
        train_here(tmp_path, train_iters=1, allow_tf32=allowed)
        assert (torch.backends.cuda.matmul.fp32_precision == "tf32") == allowed


def test_number_formats(observe):
    def formats(trainer, step):
        step()
        engine = trainer.engine
        names = ("blocks.0.mixer.in_proj.weight", "blocks.0.mixer.A_log", "blocks.0.mixer.D")
        kept = [{each.dtype for each in engine.zero_shards[name].tensors.values()} for name in names]
        return [(engine.model.weights[name].dtype, *state) for name, state in zip(names, kept, strict=True)]

    wide, narrow = torch.float32, torch.bfloat16
    assert observe(formats, precision="bfloat16") == [(wide, wide)] * 3
    assert any("slow on a CPU" in notice for notice in notices_so_far())
    for stage in range(4):
        assert observe(formats, **BF16, zero_optimization={"stage": stage}) == [(narrow, wide), *[(wide, wide)] * 2]
    assert observe(formats, **BF16, mamba_selective_fp32_params=False) == [(narrow, wide)] * 3
    assert observe(formats, **BF16, pure_bf16=True) == [(narrow, narrow), *[(wide, wide)] * 2]


def test_kahan_follows_fp32_where_plain_bf16_stalls(tmp_path):
    def after_small_updates(dtype, kahan):
        weight = torch.ones(64, dtype=dtype)
        config = OptimizerConfig(optimizer={"type": "adam", "params": {"betas": [0.9, 0.95]}}, kahan_summation=kahan)
        optimizer = ShardOptimizer([{"params": [weight], "weight_decay": 1.0}], Optimizers(config).elementwise)
        for done in range(500):  # each step and its decay take 2e-4, where bf16's spacing is 4e-3
            weight.grad, optimizer.update = torch.ones_like(weight), Update(1e-4, 1.0, done)
            optimizer.step()
        return weight.float().mean().item()

    assert after_small_updates(torch.bfloat16, False) == 1
    assert after_small_updates(torch.float32, False) == pytest.approx(0.9025, abs=1e-3)
    assert after_small_updates(torch.bfloat16, True) == pytest.approx(0.9025, abs=4e-3)
    log_dir = train_here(tmp_path, **BF16, pure_bf16=True, kahan_summation=True, save=tmp_path / "saved")
    assert Checkpoint.open(tmp_path / "saved").read("embedding.weight", "compensation").any()
    assert series(log_dir) == pytest.approx(series(train_here(tmp_path, "fp32")), rel=0.03)


def test_fusion_keys_choose_the_kernels(tmp_path):
    def chosen(**keys):
        log_dir = train_here(tmp_path, train_iters=1, **{"mamba_inner_func_fusion": None} | keys)
        kernels = dict(each.split(": ") for each in run_record(log_dir)["summary"]["kernels"].split(", "))
        return [kernels.get(name) for name in ("causal_conv", "selective_scan", "mamba_inner")]

    assert chosen() == ["reference", "reference", None]
    assert chosen(mamba_causal_conv_fusion=True) == ["numba", "reference", None]
    assert chosen(mamba_selective_scan_fusion=True) == ["reference", "numba", None]
    assert chosen(mamba_inner_func_fusion=True) == ["numba"] * 3
    assert chosen(kernel_backends={"selective_scan": "numba"}) == ["reference", "numba", None]


def test_recomputation_repeats_what_it_should(observe, monkeypatch):
    calls, forward = [], MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda *given: (calls.append(None), forward(*given))[1])

    def work(trainer, step):
        calls.clear()
        with FlopCounterMode(display=False) as counter:
            step()
        return len(calls), counter.get_total_flops()

    keys = {"attention_config": ["global"] * 2, "train_micro_batch_size_per_gpu": 8}
    plain, full = observe(work, **keys), observe(work, **keys, checkpoint_activations=True)
    selective = observe(work, **keys, checkpoint_activations=True, checkpoint_selectively=True)
    assert [plain[0], full[0], selective[0]] == [2, 4, 4]
    assert plain[1] == selective[1] < full[1]


@pytest.mark.parametrize(("name", "runs"), [("flash_attn::_flash_attn_forward", 1), ("mine::attention_gate", 2)])
def test_selective_checkpointing_keeps_listed_operators_only(name, runs):
    if name.startswith("flash_attn") and hasattr(torch.ops.flash_attn, "_flash_attn_forward"):
        pytest.skip("flash-attn has registered the real operator")
    calls = []
    library = torch.library.Library(name.partition("::")[0], "FRAGMENT")
    library.define(f"{name.partition('::')[2]}(Tensor x) -> Tensor")
    library.impl(name.partition("::")[2], lambda x: (calls.append(None), x + 1)[1], "CPU")
    operator = getattr(getattr(torch.ops, library.ns), name.partition("::")[2])
    layout = LayoutConfig(checkpoint_activations=True, checkpoint_selectively=True)
    x = torch.ones(3, requires_grad=True)
    checkpointed(lambda x: (x * operator(x.detach())).sin(), x, layout, TensorParallel()).sum().backward()
    assert len(calls) == runs


def test_the_listed_operators_exist_and_include_all_of_our_attention():
    import torch.nn.attention.varlen

    for name in SAVED_OPERATORS:
        namespace, _, operator = name.rpartition("::")
        if namespace in ("aten", "torch_attn", "_c10d_functional"):
            assert getattr(getattr(torch.ops, namespace), operator).default.name() == name
    assert torch.ops.higher_order.flex_attention.name() in SAVED_OPERATORS
    sources = "".join(path.read_text() for path in (ROOT / "megatron_lite/kernels/attention").glob("*.py"))
    ours = set(re.findall(r'"(megatron_lite::\w+_attention)"', sources))
    assert ours and ours <= SAVED_OPERATORS


class LiveBytes(TorchDispatchMode):
    """Follows the storage of every tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.storages.add(result.untyped_storage())
        return result


def test_a_cpu_keeps_no_output_of_a_norm_or_an_activation(observe):
    def kept(trainer, step):
        """In residual streams."""
        sizes = []
        with LiveBytes() as live:
            head = trainer.engine.model.head
            head.register_forward_pre_hook(lambda *_: sizes.append(sum(each.nbytes() for each in live.storages)))
            step()
        return sizes[0] / (8 * 64 * 256 * 4)

    keys = {"hidden_size": 256, "seq_length": 64, "train_micro_batch_size_per_gpu": 8, "gpt_j_residual": True}
    two, three = (observe(kept, **keys, num_layers=n, attention_config=["global"] * n) for n in (2, 3))
    # The block's input, q, k, v and the MLP's four. Attention's output, of an operator with two, is not counted.
    assert three - two == pytest.approx(8, abs=0.2)


def block_inputs_kept(configs):
    """On each rank: all that is alive between the forward and the backward pass, in residual streams."""
    kept = []
    for config in configs:
        with open_trainer(load_config(config), torch.device("cpu"), lambda: None) as trainer, LiveBytes() as live:

            def count(module, inputs, live=live):
                kept.append(sum(storage.nbytes() for storage in live.storages) / (8 * 16 * 32 * 4))

            trainer.engine.model.head.register_forward_pre_hook(count)
            trainer.train_step()
    assert kept == pytest.approx([4 + 1, 2 + 1, 4 / 2 + 1, (4 + 1) / 2], abs=0.1), (dist.get_rank(), kept)


@pytest.mark.slow
@pytest.mark.wide
def test_saved_activations_are_really_divided(tmp_path):
    keys = {"num_layers": 4, "attention_config": ["mamba", "global"] * 2, "train_micro_batch_size_per_gpu": 8}
    keys |= {"model_parallel_size": 2, "checkpoint_activations": True}
    variants = [{}, {"checkpoint_num_layers": 2}, {"partition_activations": True}, {"sequence_parallel": True}]
    configs = [write_config(tmp_path, f"run{number}", **keys | each) for number, each in enumerate(variants)]
    on_ranks(2, f"{__name__}:block_inputs_kept", configs)


def share_of_the_model_held(configs):
    from megatron_lite.model import LanguageModel

    allocate, most = LanguageModel.allocate, []

    def measure(model, *arguments):
        allocate(model, *arguments)
        held = (each.numel() + getattr(each, "ds_tensor", each[:0]).numel() for each in model.weights.values())
        most[-1] = max(most[-1], sum(held))

    LanguageModel.allocate = measure
    for config in configs:
        most.append(0)
        with open_trainer(load_config(config), torch.device("cpu"), lambda: None):
            pass
    assert max(most[1:]) < 0.65 * most[0], most


@pytest.mark.slow
@pytest.mark.wide
def test_no_rank_ever_holds_the_whole_model(tmp_path):
    keys = {"num_layers": 12, "attention_config": ["mamba", "global"] * 6}
    layouts = [{}, {"model_parallel_size": 2}, {"zero_optimization": {"stage": 3}}, {"pipe_parallel_size": 2}]
    configs = [write_config(tmp_path, f"run{number}", **keys | each) for number, each in enumerate(layouts)]
    on_ranks(2, f"{__name__}:share_of_the_model_held", configs)


def inside_deepspeed(pipeline, sharded):
    from deepspeed.accelerator import get_accelerator

    os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]
    devices, events, gathered, alive = [], [], {}, []
    get_accelerator().set_device = devices.append
    with open_trainer(load_config(pipeline), torch.device("cpu"), lambda: None) as trainer:
        assert trainer.engine._runner.engine.module.local_rank == 0
        groups = [each._get_backend(torch.device("cpu")) for each in dist.distributed_c10d._world.pg_map]
        assert len(groups) > 6 and {each.options._timeout for each in groups[1:]} == {GROUP_TIMEOUT}
    assert devices == [0], "each rank has one device, whatever its local rank"

    def note_weights(block, inputs):
        events.append("forward")
        gathered.update({name: StorageWeakRef(each.untyped_storage()) for name, each in block.named_parameters()})

    with (
        patch("torch.cpu.synchronize", lambda device: events.append("synchronize")),
        open_trainer(load_config(sharded), torch.device("cpu"), lambda: None) as trainer,
    ):
        model = trainer.engine.model
        model.blocks["1"].register_forward_pre_hook(note_weights)
        model.head.register_forward_pre_hook(lambda *_: alive.extend(n for n, s in gathered.items() if not s.expired()))
        trainer.engine._optimizer.register_step_post_hook(lambda *_: events.append("update"))
        trainer.train_step()
    assert "mlp.up.weight" in gathered and alive == [], alive
    assert [each for each, _ in groupby(events)] == ["synchronize", "forward", "update", "synchronize"]


@pytest.mark.slow
@pytest.mark.wide
def test_deepspeed_gets_our_device_and_timeout_and_zero_3_frees_and_waits_for_weights(tmp_path):
    eager = {
        f"stage3_{key}": 0 for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    }
    float8 = {"float8_recipe": "tensorwise", "float8_emulate": True}
    pipeline = write_config(tmp_path, "pipeline", pipe_parallel_size=2)
    sharded = write_config(tmp_path, "sharded", zero_optimization={"stage": 3, **eager}, **float8)
    on_ranks(2, f"{__name__}:inside_deepspeed", pipeline, sharded)


def test_garbage_is_collected_at_the_same_steps_on_all_ranks(tmp_path, monkeypatch):
    states, step = [], Trainer.train_step

    def watch(trainer):
        before = gc.get_stats()[2]["collections"]
        step(trainer)
        states.append((gc.isenabled(), gc.get_stats()[2]["collections"] - before))

    monkeypatch.setattr(Trainer, "train_step", watch)
    train_here(tmp_path, train_iters=4, gc_interval=2)
    assert states == [(False, 0), (False, 1)] * 2
    assert gc.isenabled()


@pytest.mark.parametrize(("allow_tf32", "expected"), [(True, "high"), (False, "highest")])
def test_pytorch_can_tell_its_matmul_precision_and_a_cpu_never_rounds(observe, allow_tf32, expected):
    def precisions(trainer, step):
        step()
        return torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision

    torch.set_float32_matmul_precision("medium")  # as a host program may have left it
    assert observe(precisions, allow_tf32=allow_tf32) == (expected, "ieee")
    assert torch.get_float32_matmul_precision() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("recomputes", "given", "expected"), [(True, "", "1"), (False, "", "None"), (True, "0", "0")])
def test_huge_pages_are_asked_for_where_they_pay(tmp_path, recomputes, given, expected):
    (setting := tmp_path / "setting").write_text("always [madvise] never")
    program = f"""
import os, pathlib, sys
from megatron_lite import allocator, load_config
allocator._HUGE_PAGE_SETTING = pathlib.Path({str(setting)!r})
allocator.ask_for_huge_pages(load_config(sys.argv[1]))
print(os.environ.get("THP_MEM_ALLOC_ENABLE"))"""
    config = write_config(tmp_path, checkpoint_activations=recomputes)
    assert python("-c", program, config, env=given and {"THP_MEM_ALLOC_ENABLE": given}).stdout.strip() == expected
