"""Registered optimizers, roles, rate multipliers and saved buffers: against a float64 loop, and across layouts."""

import itertools
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config.precision import PrecisionConfig
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.float8 import Float8Matmuls, use_float8
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.sharding import Sharding
from megatron_lite.planning.workload import ModelStatistics
from megatron_lite.training.engine.whole_matrices import assign_owners
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.training.optim.matrices import matrices_in
from megatron_lite.training.optim.optimizers import OPTIMIZERS
from megatron_lite.training.trainer import Trainer
from megatron_lite.verification.reference import reference_build
from tests.ranks import train_each
from tests.support import ROOT, command, on_ranks, run_record, series, train_here, write_config

PLUGINS = [ROOT / "examples/adafactor.py", ROOT / "tests/training/routed.py"]
STEPS, CPU = 4, torch.device("cpu")
ADAFACTOR = {"type": "Adafactor", "params": {"lr": 1e-2, "eps": 1e-3, "factor_decay": 0.8, "momentum": 0.5}}
RMS_PROP = {"type": "rms-prop", "params": {"lr": 1e-2, "decay": 0.7}}
RUN = {
    "ffn_config": ["routed", "routed"],
    "mamba_inner_func_fusion": None,
    "optimizer": ADAFACTOR,
    "lr_decay_style": "constant",
    "warmup": 0,
    "weight_decay": 0.5,
    "no_weight_decay": ["norm", "bias", "state", "router"],
    "train_iters": STEPS,
    "train_micro_batch_size_per_gpu": 4,
    "eval_iters": 1,
    "eval_interval": 2,
    "checkpoint_factor": 2,
}
BF16 = {"precision": "bfloat16", "force_precision": True}


@pytest.fixture(autouse=True)
def plugins():
    for each in PLUGINS:
        ml.load_plugin(each)


def keys_of(folder, name, **keys):
    return RUN | {"save": folder / f"{name}-saved"} | keys


def run(folder, name="alone", **keys):
    return train_here(folder, name, **keys_of(folder, name, **keys))


def config(folder, **keys):
    return ml.load_config(write_config(folder, **RUN | keys))


def adafactor(state, gradient, number):
    squares = gradient**2 + 1e-12
    state["r"] = 0.8 * state.get("r", 0) + 0.2 * squares.sum(1)
    state["c"] = 0.8 * state.get("c", 0) + 0.2 * squares.sum(0)
    variance = torch.outer(state["r"], state["c"]) / state["r"].sum() / (1 - 0.8**number)
    state["m"] = 0.5 * state.get("m", 0) + 0.5 * gradient / variance.sqrt()
    return state["m"]


def adam(state, gradient, number):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * gradient**2
    return state["m"] / (1 - 0.9**number) / ((state["v"] / (1 - 0.999**number)).sqrt() + 1e-3)


def rms_prop(state, gradient, number):
    state["v"] = 0.7 * state.get("v", 0) + 0.3 * gradient**2
    return gradient / (state["v"].sqrt() + 1e-3)


def plain_loop(args):
    """The losses and the final weights. All that the engine would ask a parameter is read from its name here."""
    model = LanguageModel(reference_build(args, CPU, torch.float64))
    model.allocate(CPU, torch.float64)
    model.fill(lambda name: model.initial_values(name, args.run.seed))
    inputs, states, losses = {}, {}, []
    for layer in model.blocks.values():
        layer.mlp.register_forward_pre_hook(lambda ffn, given: inputs.update({ffn: given[0].detach()}))
    for number in range(1, STEPS + 1):
        rows = torch.tensor(batch_of_step(args, number, None)[0])
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        losses.append(loss.item())
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25) > 0.25
        with torch.no_grad():
            for ffn, x in inputs.items():
                load = ((x @ ffn.router.weight.T).sigmoid() + ffn.bias).argmax(-1).bincount(minlength=16)
                ffn.bias += 2e-3 * (8 - load)
                ffn.offset += 0.5 * (F.gelu(x @ ffn.up.weight.T).mean(0) - ffn.offset)
                ffn.tokens_seen += len(x)
            for name, weight in model.named_parameters():
                if weight.grad is None:
                    continue
                is_matrix = weight.dim() == 2 and not any(each in name for each in ("A_log", "router"))
                rate = 1e-2 * (0.25 if "up.weight" in name else 3 if "gain" in name else 1)
                formula, parts = rms_prop, 1
                if args.optimization.choice.type == "adafactor":
                    formula = adafactor if is_matrix and "conv" not in name and "embedding" not in name else adam
                    parts = 3 if "qkv.weight" in name else 2 if "in_proj" in name else 1
                for index, gradient in enumerate(weight.grad.chunk(parts)):
                    direction = formula(states.setdefault((name, index), {}), gradient, number)
                    part = weight.chunk(parts)[index]
                    part -= rate * (direction + 0.5 * is_matrix * part)
        model.zero_grad()
    return losses, model.state_dict()


@pytest.mark.parametrize("optimizer", [ADAFACTOR, RMS_PROP], ids=["whole matrices", "element by element"])
def test_a_run_follows_a_plain_float64_loop(tmp_path, optimizer):
    log_dir = run(tmp_path, optimizer=optimizer, checkpoint_activations=True, probe_interval=1)
    losses, weights = plain_loop(ml.load_config(tmp_path / "alone.yml"))
    assert series(log_dir) == pytest.approx(losses, rel=1e-5)
    loaded = ml.load_model(tmp_path / "alone-saved").state_dict()
    assert loaded["blocks.1.mlp.tokens_seen"] == STEPS * 128 and loaded["blocks.1.mlp.bias"].any()
    torch.testing.assert_close(loaded, weights, atol=2e-5, rtol=0, check_dtype=False)


def test_summary_metrics_plan_and_resume_know_both_optimizers(tmp_path, monkeypatch):
    accepts = Trainer._accepts
    monkeypatch.setattr(Trainer, "_accepts", lambda self, step, *rest: step != 3 and accepts(self, step, *rest))
    log_dir = run(tmp_path, log_optimizer_states=True, zero_optimization={"stage": 2})
    summary, saved = run_record(log_dir)["summary"], Checkpoint.open(tmp_path / "alone-saved")
    assert saved.read("blocks.0.mlp.tokens_seen") == 3 * 128, "a skipped step updates no buffer"
    assert "ZeRO 0 (not 2: one data-parallel rank has nothing to shard)" in summary["layout"]

    for_adam, for_adafactor = summary["optimizer"].split("; ")
    assert for_adam.startswith("AdamW") and for_adafactor.startswith("adafactor")
    assert all(each in for_adam for each in ("embedding.weight", "mixer.conv.weight", "mlp.router.weight", "A_log"))
    assert "attention.qkv.weight" in for_adafactor and "tokens_seen" not in summary["optimizer"]
    rows = saved.read("blocks.1.mlp.up.weight:0:rows", "rows")
    assert series(log_dir, "optimizer_state_norms/rows_blocks.1.mlp.up.weight")[-1] > 0 and rows.shape == (48, 1)

    sizes = dict.fromkeys(saved.kinds, 0)
    for name in saved.shapes:
        sizes |= {kind: sizes[kind] + saved.read(name, kind).numel() for kind in saved.kinds_of(name)}
    parameters = sizes.pop("weight") - 2 * (16 + 48 + 1)
    assert summary["model"].startswith(f"{parameters:,} parameters")
    assert ModelStatistics(config(tmp_path), CPU).state_bytes * parameters == pytest.approx(4 * sum(sizes.values()))

    with pytest.raises(ml.UserError, match=r"trained with adafactor.*no_load_optim"):
        run(tmp_path, "other", load=saved.path, optimizer=RMS_PROP)


def train_with_plugins(configs):
    for each in PLUGINS:
        ml.load_plugin(each)
    calls, update = [], OPTIMIZERS["adafactor"].update
    OPTIMIZERS["adafactor"].update = lambda *arguments: (calls.append(1), update(*arguments))
    train_each(configs[:1])
    dist.all_reduce(total := torch.tensor(len(calls)))
    assert calls and total == STEPS * 13, "every rank has some of the 13 matrices, and no two have the same"
    train_each(configs[1:])


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40, **options}}


def check_layouts(folder, ranks, layouts):
    """Every other one resumes the step 2 that the one before it saved, and one process resumes the last."""
    run(folder)
    runs = {}
    for (before, _), (name, keys) in itertools.pairwise([(None, {}), *layouts.items()]):
        runs[name] = keys | ({"load": folder / f"{before}-saved/global_step2"} if "resumed" in name else {})
    configs = [write_config(folder, name, **keys_of(folder, name, **keys)) for name, keys in runs.items()]
    on_ranks(ranks, f"{__name__}:train_with_plugins", configs)
    run(folder, "resumed alone", load=folder / f"{next(iter(runs))}-saved/global_step2")

    expected = Checkpoint.open(folder / "alone-saved")
    for name in (*runs, "resumed alone"):
        actual, is_exact = Checkpoint.open(folder / f"{name}-saved"), "precision" not in runs.get(name, {})
        losses = series(folder / name)
        assert losses == pytest.approx(series(folder / "alone")[-len(losses) :], rel=1e-5 if is_exact else 0.03), name
        assert actual.shapes == expected.shapes and actual.read("blocks.1.mlp.tokens_seen") == STEPS * 128
        assert actual.read("blocks.1.mlp.offset").dtype == torch.float32
        for tensor, kind in ((each, kind) for each in expected.shapes for kind in expected.kinds_of(each)):
            if is_exact:
                values = expected.read(tensor, kind)
                assert (actual.read(tensor, kind) - values).norm() <= 1e-3 * values.norm() + 1e-6, (name, tensor, kind)


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(tmp_path):
    layouts = {
        "zero 1": zero(1),
        "resumed zero 3": zero(3),
        "sequence": {"model_parallel_size": 2, "sequence_parallel": True, "checkpoint_activations": True},
        "resumed zero 0": zero(0),
        "zero 2": zero(2),
    }
    check_layouts(tmp_path, 2, layouts)


@pytest.mark.slow
@pytest.mark.wide
def test_four_ranks_give_the_run_of_one(tmp_path):
    tp, pp = {"model_parallel_size": 2}, {"pipe_parallel_size": 2}
    offload = {"offload_optimizer": {"device": "cpu"}}
    layouts = {
        "tensor and pipeline": tp | pp,
        "resumed tensor and zero 3": tp | zero(3, **offload),
        "pipeline and zero 1": pp | zero(1),
        "resumed offload": tp | zero(2, **offload),
        "bf16": tp | BF16 | zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}},
        "pure bf16": tp | BF16 | zero(2) | {"pure_bf16": True},
    }
    check_layouts(tmp_path, 4, layouts)


@pytest.mark.slow
@pytest.mark.wide
def test_verify_accepts_them_and_finds_a_buffer_that_is_updated_wrongly(tmp_path):
    path = write_config(tmp_path, **RUN | {"checkpoint_factor": None, "ffn_config": ["routed", "mlp"]})
    arguments = ["verify", path, "--nproc", 2, *(word for each in PLUGINS for word in ("--plugin", each))]
    command(*arguments)
    fault = tmp_path / "fault.py"
    fault.write_text(
        "from megatron_lite.training.engine import engine\n"
        "engine.sum_statistics = lambda model, mesh, parts, sum=engine.sum_statistics: sum(model, mesh, parts * 2)\n"
    )
    assert "blocks.0.mlp." in command(*arguments, "--plugin", fault, expect=1).stdout


def test_plain_buffers_that_change_are_saved_and_resumed(tmp_path):
    keys = {"ffn_config": ["centred", "mlp"], "optimizer": RMS_PROP}
    whole = run(tmp_path, **keys)
    resumed = run(tmp_path, "resumed", **keys, load=tmp_path / "alone-saved/global_step2")
    assert series(resumed) == series(whole)[2:]
    assert "blocks.0.mlp.signs" not in Checkpoint.open(tmp_path / "resumed-saved").shapes
    ffn = ml.load_model(tmp_path / "resumed-saved").blocks["0"].mlp
    assert ffn.passes == 2 * STEPS and ffn.started and ffn.mean.any()


def test_a_registered_optimizer_runs_on_bf16_state(tmp_path):
    losses = series(run(tmp_path, optimizer=RMS_PROP, pure_bf16=True, **BF16))
    assert Checkpoint.open(tmp_path / "alone-saved").read("blocks.1.mlp.up.weight", "square").dtype == torch.bfloat16
    assert losses == pytest.approx(series(run(tmp_path, "fp32", optimizer=RMS_PROP)), rel=0.02)
    assert losses[-1] < 0.9 * losses[0]


def test_lora_and_float8_pass_over_a_router_and_freezing_stops_buffers(tmp_path):
    args = config(tmp_path, lora={"rank": 2, "targets": ["routed"]})
    model = adapt(LanguageModel(Build(args.model)), args.adaptation)
    assert {name.split(".")[3] for name in model.specs if ".lora." in name} == {"up", "down"}
    assert not any(spec.update for spec in model.specs.values())
    start = model.initial_values("blocks.0.mlp.down.lora.0.A", seed=0).abs().max()
    assert 0.9 < start * 48**0.5 <= 1, "an adapter starts within 1 / sqrt(fan-in)"
    use_float8(model, model, PrecisionConfig(float8_recipe="tensorwise", float8_emulate=True))
    ffn = model.blocks["0"].mlp
    assert isinstance(ffn.up.matmuls, Float8Matmuls) and not isinstance(ffn.router.matmuls, Float8Matmuls)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"type": "adafactor", "params": {"factor_decy": 0.5}}, "Did you mean 'factor_decay'"),
        ({"type": "adafactor", "params": {"factor_decay": 2}}, "optimizer.params.factor_decay.*less than 1"),
        ({"type": "rms_prop", "params": {"betas": [0.9, 0.9]}}, "no key 'betas'. Its keys are lr, decay"),
        ({"type": "rms_prop", "params": {"weight_decay": 0.1}}, "top level"),
        ({"type": "adam", "params": {"factor_decay": 0.5}}, "optimizer.params.factor_decay.*unknown key"),
        ({"type": "shampoo", "params": {"block": 3}}, "adafactor, rms_prop, not 'shampoo'.*--plugin"),
    ],
)
def test_an_optimizer_has_its_own_checked_keys(tmp_path, optimizer, message):
    with pytest.raises(ml.UserError, match=message):
        config(tmp_path, optimizer=optimizer)


def test_mistakes_in_a_plugin_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"subclass of megatron_lite.Optimizer"):
        ml.register_optimizer("theirs", torch.optim.RMSprop)
    with pytest.raises(TypeError, match="AdamParams"):
        ml.register_optimizer("no_adam", ml.MatrixOptimizer, ml.OptimizerParams)
    with pytest.raises(ValueError, match="built in"):
        ml.register_optimizer("adamw", ml.Optimizer)
    with pytest.raises(ValueError, match="state_names"):
        ml.register_optimizer("comma", type("Comma", (ml.Optimizer,), {"state_names": "mean"}))
    with pytest.raises(ValueError, match="role is one of"):
        ml.declare((2,), None, "vector")

    class Forgetful(ml.Sublayer):
        def __init__(self, build):
            super().__init__()
            self.load = ml.declare_buffer((1,), lambda x, _: x.zero_(), torch.Tensor.add_)

        def forward(self, x, context):
            for name in names:
                context.add_statistics(name, x.sum())
            return x

    ml.register_ffn("forgetful", Forgetful)
    for names, message in (([], "must call context.add_statistics"), (["lod"], "has: blocks.0.mlp.load")):  # noqa: B007
        with pytest.raises(ml.UserError, match=message):
            run(tmp_path, ffn_config=["forgetful", "mlp"], save=None)


def test_the_config_of_an_optimizer_needs_no_torch():
    code = "import sys, megatron_lite as ml; ml.AdamParams, ml.OptimizerParams; print(int('torch' in sys.modules))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) == 0


def test_each_of_a_stack_and_each_fused_part_is_a_matrix():
    logical = torch.arange(120).view(3, 10, 4)
    found = [each.of(logical).tolist() for each in matrices_in(Sharding((3, 10, 4), 1, (2, 8)))]
    assert found == logical[:, :2].tolist() + logical[:, 2:].tolist()


def test_owners_have_equal_loads_and_hold_their_matrices_where_they_can():
    sizes = {(depth, index): size for depth in range(5) for index, size in enumerate((16, 12, 4, 16))}
    for holders in (range(4), [0]):
        owned = assign_owners(sizes, dict.fromkeys(sizes, holders), 4)
        assert sorted(itertools.chain(*owned)) == sorted(sizes)
        assert [sum(map(sizes.get, keys)) for keys in owned] == [60] * 4
    owned = assign_owners(sizes, {key: [key[0]] for key in sizes}, 5)
    assert [{depth for depth, _ in keys} for keys in owned] == [{rank} for rank in range(5)]


def test_a_parameter_can_be_split_along_two_mesh_axes():
    logical = torch.arange(4.0 * 6 * 5).view(4, 6, 5)
    spec = ParameterSpec((4, 6, 5), {"ep": Sharding((4, 6, 5), 0), "tp": Sharding((4, 6, 5), 1)}, None, "matrix")
    for ep, tp in itertools.product(range(2), range(3)):
        local, axes = logical.chunk(2)[ep].chunk(3, 1)[tp], {"ep": Group(ep, 2), "tp": Group(tp, 3)}
        shards = spec.shards(local.flatten()[3:17], axes, start=3)
        assert spec.local_shape(axes) == local.shape and sum(each.data.numel() for each in shards) == 14
        assert all(torch.equal(each.data, logical[each.slices]) for each in shards)
