import json
import re
import sys

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.finding import shipped_configs
from megatron_lite.config.loading import parse_override
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, Context, LanguageModel, register_block_type
from megatron_lite.model.build import declare
from megatron_lite.model.initialization import ones
from megatron_lite.model.recompute_activations import recompute_activations
from megatron_lite.planning import make_plan, warning
from megatron_lite.planning.hardware import find_gpu
from megatron_lite.planning.tracing import trace_block
from megatron_lite.training import train
from megatron_lite.utils.notices import notices_so_far
from tests.support import on_ranks, train_here, write_config

CPU = torch.device("cpu")


def config(folder, **keys):
    return load_config(write_config(folder, **keys))


def saved_for_backward(args):
    """The bytes that autograd keeps when the first block really runs on one sample."""
    kernels = KernelSelector(CPU, torch.float32)
    model = LanguageModel(Build(args.model, kernels, args.kernels))
    model.allocate(CPU, torch.float32)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.randn(args.batch.seq_length, args.model.hidden_size, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = model.blocks["0"](x, Context((1, len(x))))
    weights = {weight.data_ptr() for weight in model.parameters()}
    return y.grad_fn and sum(size for address, size in storages.items() if address not in weights)


def allocated_on_a_cpu(args):
    """The bytes that the allocator is left with by such a pass, where the block spares what it can."""
    model = LanguageModel(Build(args.model, KernelSelector(CPU, torch.float32), args.kernels))
    recompute_activations(model, args.kernels)
    model.allocate(CPU, torch.float32)
    x = torch.randn(args.batch.seq_length, args.model.hidden_size, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = model.blocks["0"](x, Context((1, len(x))))
    return y.grad_fn and sum(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize(
    ("block", "keys", "tolerance"),
    [
        ("flash", {"activation": "swiglu", "ffn_hidden_size": 48, "qk_norm": "full"}, 0.01),
        ("mla", {"kv_lora_rank": 16, "qk_rope_head_size": 4}, 0.01),
        ("mamba", {}, 0.01),
        ("mamba", {"mamba_inner_func_fusion": False}, 0.06),  # scaled up from a few tokens, constants included
        ("mamba2", {"mamba2_head_size": 16, "mamba2_state_size": 8}, 0.01),
    ],
)
def test_a_trace_keeps_what_a_real_pass_keeps(tmp_path, block, keys, tolerance):
    args = config(tmp_path, attention_config=[block] * 2, seq_length=64, **keys)
    for on_gpu, really_kept in ((True, saved_for_backward), (False, allocated_on_a_cpu)):
        if on_gpu and args.model.mixers[0].config.is_recurrent:
            continue  # a GPU's scans save other states: see the next test
        traced = trace_block(args, 0, args.layout, torch.float32, on_gpu)
        assert traced.peak > traced.kept == pytest.approx(really_kept(args), rel=tolerance)


def test_the_scans_on_a_gpu_keep_what_their_triton_kernels_keep():
    hidden, inner = 768, 1536
    mamba = 2 * inner + (48 + 2 * 16) + 2 * inner * 16 / 16  # fp32 states every 16 tokens
    projected, convolved, states = 2 * inner + 2 * 128 + 24, inner + 2 * 128, inner * 128 / 64
    for name, values in (("mamba-130m", mamba), ("mamba2-130m", projected + convolved + states + 2 * inner)):
        args = load_config(name, {"checkpoint_activations": False, "partition_activations": False})
        kept = trace_block(args, 0, args.layout, torch.bfloat16, on_gpu=True).kept
        assert kept == pytest.approx(2048 * 2 * (2 * hidden + values), rel=0.015)


def test_a_new_block_type_needs_no_formula(tmp_path):
    class Sines(torch.nn.Module):
        def __init__(self, build):
            super().__init__()
            self.gain = declare((build.config.hidden_size,), ones, "norm")

        def forward(self, x, context):
            return x.sin().sin().sin() * self.gain

        def flops_per_token(self, seq_length):
            return 0

    register_block_type("sines", Sines)
    args = config(tmp_path, attention_config=["sines"] * 2)
    assert trace_block(args, 0, args.layout, torch.float32, on_gpu=False).kept == 4 * (16 * 32 * 4)


def test_memory_by_kind_follows_the_zero_papers_arithmetic():
    def kinds(**keys):
        plan = make_plan(load_config("recipes/open-lm-7b", {"device": "cuda"} | keys), 64)
        return {kind: size / plan["parameters"] for kind, size in plan["memory"]["bytes"].items()}

    one, two, three = (kinds(zero_optimization={"stage": stage}) for stage in (1, 2, 3))
    assert [one["weights"], one["gradients"], one["optimizer"]] == pytest.approx([2, 2, 12 / 64])
    assert [two["weights"], three["weights"], three["gradients"]] == pytest.approx([2, 2 / 64, 2 / 64])
    assert two["gradients"] <= 4 / 64 + 1e-9
    assert kinds(pure_bf16=True)["optimizer"] == pytest.approx(6 / 64)
    assert kinds(zero_optimization={"stage": 1, "cpu_offload": True})["optimizer"] == 0
    assert kinds(zero_optimization={"stage": 3, "offload_param": {"device": "cpu"}})["weights"] == 0


def test_recomputation_and_division_lower_the_activations(tmp_path):
    def activations(**keys):
        sizes = {"num_layers": 8, "attention_config": ["flash"] * 8, "seq_length": 4096}
        return make_plan(config(tmp_path, **sizes | keys), gpu_name="H100")["memory"]["bytes"]["activations"]

    full, tensor = {"checkpoint_activations": True}, {"model_parallel_size": 2}
    assert activations() > activations(checkpoint_selectively=True, **full) > activations(**full)
    assert activations() > activations(**tensor) > activations(sequence_parallel=True, **tensor)
    # The first of two stages has half the blocks, and two micro-batches under way.
    assert activations(pipe_parallel_size=2, padded_vocab_size=32) == pytest.approx(activations(), rel=0.1)


def test_flops_match_pytorchs_counter(tmp_path):
    args = config(tmp_path, attention_config=["global"] * 2, seq_length=1, pos_emb="none")
    model = LanguageModel(Build(args.model, KernelSelector(CPU, torch.float32, forced={"attention": "reference"})))
    model.allocate(CPU, torch.float32)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 1, dtype=torch.long)).sum().backward()
    assert make_plan(args)["flops_per_token"]["model"] == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize(
    "keys",
    [{}, {"no_save_optim": True}, {"optimizer": {"type": "lion"}}],
    ids=["adam", "weights", "lion"],
)
def test_the_checkpoint_has_the_planned_size(tmp_path, keys):
    train_here(tmp_path, train_iters=1, save=tmp_path / "save", **keys)
    written = sum(path.stat().st_size for path in (tmp_path / "save").rglob("*.safetensors"))
    assert make_plan(load_config(tmp_path / "run.yml"))["checkpoint_bytes"] == pytest.approx(written, rel=0.03)


def count_traffic(configs):
    """On two ranks, where a rank sends all of a tensor in an all-reduce, and half of it in the other two."""
    sent = []
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
        original = getattr(dist, name)

        def counted(*tensors, name=name, collective=original, **options):
            if dist.get_world_size(options.get("group")) == 2 and not isinstance(tensors[-1], dist.ProcessGroup):
                largest = max(each.nbytes for each in tensors if isinstance(each, torch.Tensor))
                sent.append(largest / (1 if name == "all_reduce" else 2))
            return collective(*tensors, **options)

        setattr(dist, name, counted)
    for path in configs:
        sent.clear()
        train(args := load_config(path), CPU)
        planned = make_plan(args, 2)["sent_bytes_per_step"]
        assert planned["tensor"] == pytest.approx(sum(sent), rel=0.03), (path, planned, sum(sent))


@pytest.mark.slow
def test_tensor_traffic_is_what_the_ranks_send(tmp_path):
    keys = {"model_parallel_size": 2, "train_iters": 1, "seq_length": 64}
    again = {"sequence_parallel": True, "checkpoint_activations": True}
    configs = [write_config(tmp_path, "plain", **keys), write_config(tmp_path, "again", **keys, **again)]
    on_ranks(2, "tests.planning.test_plan:count_traffic", configs)


def test_the_ranked_layouts_fit_keep_the_batch_and_can_be_used(capsys):
    plan_of = ["plan", "recipes/open-lm-7b", "--world-size", "4096", "--json"]
    assert main([*plan_of, "--memory", "8GB"]) == 0
    shown = capsys.readouterr()
    plan = json.loads(shown.out)
    layouts = plan["layouts"]

    assert "own layout cannot run on 4,096 ranks" in shown.err
    assert len(layouts) > 5 and all(each["peak_memory_bytes"] < 8 * 2**30 for each in layouts)
    assert [each["step_seconds"] for each in layouts] == sorted(each["step_seconds"] for each in layouts)
    assert {each["data"] * each["micro_batch"] * each["accumulation"] for each in layouts} == {2048}
    assert {each["data"] * each["context"] * each["tensor"] * each["pipeline"] for each in layouts} == {4096}
    at_peak_speed = plan["flops_per_token"]["model"] * plan["tokens_per_step"] / (4096 * 989.5e12)
    assert plan["time"]["parts"]["compute"] == pytest.approx(at_peak_speed / plan["time"]["efficiency"], rel=0.01)

    flags = [f"--set={key}={json.dumps(value)}" for key, value in layouts[-1]["keys"].items()]
    assert main([*plan_of, "--set", "device=cuda", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["peak_memory_bytes"] == layouts[-1]["peak_memory_bytes"]


def test_the_text_is_a_config_and_says_what_does_not_fit(tmp_path, capsys, monkeypatch):
    assert main(["plan", str(write_config(tmp_path)), "--gpu", "a100", "--memory", "0.0001"]) == 0
    text = capsys.readouterr().out
    assert yaml.safe_load(text)["hidden_size"] == 32
    assert text.index("memory per rank") < text.index("\nhidden_size")
    assert "DOES NOT FIT" in text and "No layout fits" in text and "assuming" in text
    assert "no micro-batch fits" in text and "an estimated" in text and "OLMo-core" in text

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["plan", "demo", "--gpu", "H100"]) == 0
    assert len(lines := capsys.readouterr().out.splitlines()) < 30 and lines[0].startswith("parameters")

    assert main(["plan", "demo", "--gpu", "H900"]) == 2
    assert "the known ones are" in capsys.readouterr().err


@pytest.mark.wide
def test_every_shipped_model_fits_the_cards_that_it_names():
    for name, path in shipped_configs().items():
        if (args := load_config(name, {"device": "cuda"})).has_model:
            cards = re.findall(r"(\d+) x (\d+) GB \(", path.read_text())
            assert cards, f"{name} names no card"
            for count, size in cards:
                peak = make_plan(args, int(count))["peak_memory_bytes"]
                assert peak <= find_gpu("H100", int(size)).usable_bytes, (name, count, size)


@pytest.mark.parametrize(
    ("keys", "memory", "recomputation"),
    [
        ({"train_micro_batch_size_per_gpu": 16}, 80, "none"),
        ({"train_batch_size": None, "train_micro_batch_size_per_gpu": 32, "gas": 2}, 40, "none"),
        ({"seq_length": 32768}, 16, "full"),
    ],
)
def test_plan_and_train_name_the_largest_micro_batch_that_fits(capsys, keys, memory, recomputation):
    name, keys, usable = "recipes/llama-670m", keys | {"device": "cuda"}, find_gpu("H100", memory).usable_bytes
    warning.warn_unless_it_fits(load_config(name, keys), torch.device("cuda"), 2, usable)
    (said,) = notices_so_far()
    flags = re.findall(r"--set (\S+)", said)
    mended = load_config(name, keys | dict(map(parse_override, flags)))
    plan, sizes = make_plan(mended, 2), mended.batch_sizes(2)
    assert f"micro-batch of {sizes.micro} " in said and sizes.samples == 128
    assert plan["peak_memory_bytes"] <= usable and plan["layout"]["recomputation"] == recomputation
    twice = {"train_micro_batch_size_per_gpu": 2 * sizes.micro, "gradient_accumulation_steps": sizes.accumulation // 2}
    assert make_plan(mended.with_keys(**twice), 2)["peak_memory_bytes"] > usable

    overrides = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    assert main(["plan", name, "--world-size=2", f"--memory={memory}", *overrides]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("# to make it fit"))
    assert re.findall(r"--set (\S+)", line) == flags


def test_without_a_batch_there_is_only_the_model(tmp_path):
    plan = make_plan(config(tmp_path, train_batch_size=None, train_micro_batch_size_per_gpu=None))
    assert (plan["parameters"], plan["tokens_per_step"], plan["peak_memory_bytes"]) == (39_200, None, None)


def test_train_warns_only_if_the_plan_does_not_fit(tmp_path, monkeypatch):
    args = config(tmp_path, padded_vocab_size=None)
    needed = make_plan(args)["peak_memory_bytes"]
    warning.warn_unless_it_fits(args, CPU, 1, needed)
    assert notices_so_far() == []
    warning.warn_unless_it_fits(args, CPU, 1, needed - 1)
    assert "MAY NOT FIT" in notices_so_far()[0]


@pytest.mark.parametrize("keys", [{}, {"mamba_inner_func_fusion": False, "mamba_state_size": 64}])
def test_the_shortcut_never_hides_a_run_that_does_not_fit(tmp_path, keys):
    args = config(tmp_path, attention_config=["mamba"] * 2, seq_length=1 << 20, **keys)
    warning.warn_unless_it_fits(args, CPU, 1, make_plan(args)["peak_memory_bytes"] - 1)
    assert "MAY NOT FIT" in notices_so_far()[0]
