"""Muon: against a float64 loop and torch's own, and the same in every layout."""

import itertools
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.model import Build, LanguageModel
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.training.engine import whole_matrices
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.training.optim import muon
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.matrices import matrices_in
from megatron_lite.training.optim.optimizers import Update
from megatron_lite.verification.reference import reference_build
from tests.ranks import train_each
from tests.support import on_ranks, run_record, series, train_here, write_config
from tests.verification.running import reports

CPU = torch.device("cpu")
MUON = {"type": "Muon", "params": {"lr": 1e-2, "eps": 1e-3}}
RUN = {
    "num_layers": 3,
    "attention_config": ["mamba", "global", "mamba2"],
    "ffn_config": ["none", "mlp", "moe"],
    "num_kv_heads": 2,
    "mamba2_head_size": 8,
    "mamba2_state_size": 6,
    "mamba2_groups": 2,
    "mamba2_chunk_size": 8,
    "activation": "swiglu",
    "ffn_hidden_size": 48,
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_router_type": "topk",
    "moe_ffn_hidden_size": 10,
    "moe_aux_loss_weight": 0,
    "moe_z_loss_weight": 0,
    "optimizer": MUON,
    "lr_decay_style": "constant",
    "warmup": 0,
    "weight_decay": 0.5,
    "train_iters": 4,
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": None,
    "checkpoint_factor": 2,
}
PARTS = {
    "blocks.0.mixer.in_proj.weight": [64, 64],
    "blocks.1.attention.qkv.weight": [32, 16, 16],
    "blocks.1.mlp.up.weight": [48, 48],
    "blocks.2.mixer.in_proj.weight": [64, 64, 12, 12, 8],
    "blocks.2.mlp.experts.up.weight": [10, 10],
}
MATRICES = 5 + 7 + 6 + 4 * 3
BF16 = {"precision": "bfloat16", "force_precision": True}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}, "force_precision": True}
TP2, PP2, EP2 = {"model_parallel_size": 2}, {"pipe_parallel_size": 2}, {"expert_parallel_size": 2}
LORA = {"lora": {"rank": 4, "targets": ["query", "projection", "mamba"]}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40, **options}}


def keys_of(folder, name, **keys):
    return RUN | {"save": folder / f"{name}-saved"} | keys


def run(folder, name="alone", **keys):
    return train_here(folder, name, **keys_of(folder, name, **keys))


def config(folder, **keys):
    return ml.load_config(write_config(folder, **RUN | keys))


def orthogonalised(matrices):
    """By what the iteration does to the singular values."""
    U, s, Vh = torch.linalg.svd(matrices, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return U * s[..., None, :] @ Vh


def plain_loop(args):
    model = LanguageModel(reference_build(args, CPU, torch.float64))
    model.allocate(CPU, torch.float64)
    model.fill(lambda name: model.initial_values(name, args.run.seed))
    model.double()
    weights = dict(model.named_parameters())
    decayed = [name for name, each in weights.items() if each.dim() > 1 and "A_log" not in name]
    hidden = [name for name in decayed if not any(word in name for word in ("embedding", "conv", "router"))]
    others = [
        {"params": [each], "weight_decay": 0.5 * (name in decayed)}
        for name, each in weights.items()
        if name not in hidden
    ]
    adam, momenta, losses = torch.optim.AdamW(others, lr=1e-2, eps=1e-3), dict.fromkeys(hidden, 0), []
    for step in range(1, args.run.train_iters + 1):
        rows = torch.tensor(batch_of_step(args, step, None)[0])
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        adam.step()
        for name in hidden:
            weight, gradient = weights[name].data, weights[name].grad
            momenta[name] = 0.95 * momenta[name] + 0.05 * gradient
            parts = PARTS.get(name, [weight.shape[-2]])
            for part, own in zip(
                weight.split(parts, -2), (0.05 * gradient + 0.95 * momenta[name]).split(parts, -2), strict=True
            ):
                part -= 1e-2 * (0.2 * max(part.shape[-2:]) ** 0.5 * orthogonalised(own) + 0.5 * part)
        model.zero_grad()
    return losses, model.state_dict()


def test_a_run_follows_a_plain_float64_loop(tmp_path):
    with patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as calls:
        log_dir = run(tmp_path, train_iters=10, checkpoint_factor=None)
    losses, weights = plain_loop(ml.load_config(tmp_path / "alone.yml"))
    loaded = ml.load_model(tmp_path / "alone-saved").state_dict()
    assert series(log_dir) == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(loaded, weights, atol=1e-4, rtol=0, check_dtype=False)
    assert (8, 10, 32) in [call.args[0].shape for call in calls.call_args_list], "the experts go in one batch"

    for_adam, for_muon = run_record(log_dir)["summary"]["optimizer"].split("; ")
    assert for_adam.startswith("AdamW") and for_muon.startswith("Muon")
    assert all(each in for_adam for each in ("embedding.weight", "conv.weight", "router.weight", "A_log", "norm"))
    assert all(each in for_muon for each in ("qkv.weight", "in_proj.weight", "experts.up.weight"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "params",
    [
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.8, "ns_steps": 3},
        {"adjust_lr_fn": "original", "ns_coefficients": (2.0, -1.5, 0.5)},
    ],
)
def test_an_update_is_within_3_percent_of_torchs(tmp_path, params, dtype):
    keys = {"type": "Muon", "params": params | {"lr": 1e-3, "muon_lr": 0.02}}
    optimizer = Optimizers(config(tmp_path, optimizer=keys).optimization, dtype).matrix
    generator = torch.Generator().manual_seed(0)
    for shape in ((96, 32), (32, 96), (4, 64)):
        start, *gradients = torch.randn(3, *shape, generator=generator)
        ours, theirs, state = start[None].clone(), start.clone().requires_grad_(), {"momentum": torch.zeros(1, *shape)}
        oracle = torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1, **params)
        for number, gradient in enumerate(gradients, 1):
            theirs.grad = gradient.clone()
            oracle.step()
            optimizer.update_stack(ours, gradient[None], state, ml.OptimizerStep(1e-3, 0.1, number))
            assert (ours[0] - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"muon_lr": 0.02}, "muon_lr needs adjust_lr_fn"),
        ({"muon_lr": 0.02, "adjust_lr_fn": "original", "lr": 0}, "lr must be above 0"),
        ({"adam_lr": 1e-3}, "no key 'adam_lr'. Write AdamW's rate as lr"),
        ({"ns_method": "gram"}, "no key 'ns_method'. Remove it"),
        ({"ns_step": 5}, "Did you mean 'ns_steps'"),
        ({"ns_steps": 100}, "ns_steps.*less than 100"),
    ],
)
def test_keys_without_a_clear_meaning_are_refused(tmp_path, params, message):
    with pytest.raises(ml.UserError, match=message):
        config(tmp_path, optimizer={"type": "Muon", "params": params})


def test_a_run_changes_between_adamw_and_muon_only_when_told_to(tmp_path):
    small = {"num_layers": 1, "attention_config": ["global"], "ffn_config": ["mlp"]}
    small |= {key: None for key in RUN if key.startswith(("moe", "mamba"))} | {"mamba_inner_func_fusion": None}
    before = run(tmp_path, "adam", **small, optimizer=MUON | {"type": "adam"}, train_iters=2)
    for steps, old, new in ((3, "adam", "muon"), (4, "muon", "adamw")):
        keys = small | {"load": f"{before}-saved", "optimizer": MUON | {"type": new}, "train_iters": steps}
        with pytest.raises(ml.UserError, match=f"trained with {old}.*no_load_optim"):
            run(tmp_path, "refused", **keys)
        before = run(tmp_path, new, **keys, no_load_optim=True)
        saved = Checkpoint.open(f"{before}-saved")
        assert saved.state["optimizer_updates"] == 1 and ("momentum" in saved.kinds) == (new == "muon")


def test_plan_counts_the_momentum_and_the_buffers_of_a_round(tmp_path):
    def memory(optimizer, **keys):
        args = config(tmp_path, optimizer=optimizer, hidden_size=4096, ffn_hidden_size=16384, **keys)
        statistics = ModelStatistics(args, torch.device("cuda"))
        return statistics, peak_memory(Workload.of(statistics, args, 4))

    statistics, with_muon = memory(MUON, **BF16, **zero(1, reduce_bucket_size=10**6))
    hidden = sum(spec.sharding.numel for spec in statistics.whole.specs.values() if spec.role == "matrix")
    saved = memory("adam", **BF16, **zero(1))[1].kinds["optimizer"] - with_muon.kinds["optimizer"]
    assert saved == pytest.approx(4 * hidden / 4), "one fp32 moment less, over four ranks"
    assert with_muon.moment == "the optimizer's step" and with_muon.kinds["buffers"] >= 8 * 4096 * 16384
    assert memory(MUON, **zero(0))[1].kinds["optimizer"] < 1.1 * hidden, "it is divided at stage 0 too"


@pytest.mark.parametrize("adjust_lr_fn", ["match_rms_adamw", "original"])
def test_under_mup_a_step_grows_as_the_root_of_outputs_over_inputs(tmp_path, adjust_lr_fn):
    """In spectral norm, for square matrices and for the thin B and C of Mamba-2. The decay stays the same."""

    def steps(width):
        optimizer = {"type": "Muon", "params": {"adjust_lr_fn": adjust_lr_fn}}
        widths = {key: width // 32 * RUN[key] for key in ("ffn_hidden_size", "moe_ffn_hidden_size")}
        args = config(tmp_path, **widths, hidden_size=width, use_mup=True, mup_base_hidden_size=32, optimizer=optimizer)
        optimizers, found = Optimizers(args.optimization), []
        for spec in filter(optimizers.takes_whole, LanguageModel(Build(args.model)).specs.values()):
            for number, (rows, columns) in enumerate(each.region.shape for each in matrices_in(spec.sharding)):
                step, _ = optimizers.matrix_step(spec, number, Update(1.0, 1.0, 0))
                weight, gradient = torch.zeros(2, 1, rows, columns)
                gradient[0, 0, 0] = 1
                optimizers.matrix.update_stack(weight, gradient, {"momentum": torch.zeros_like(weight)}, step)
                found += [float(weight.norm()) / (rows / columns) ** 0.5, step.lr * step.weight_decay]
        return found

    assert steps(128) == pytest.approx(steps(32), rel=1e-4)


def train_and_count(configs):
    """In several rounds, of which some leave a rank idle."""
    whole_matrices.ROUND_ELEMENTS = 3000
    update, counts = muon.Muon.update_stack, []
    muon.Muon.update_stack = lambda self, weights, *rest: (counts.append(len(weights)), update(self, weights, *rest))
    for each in configs:
        counts.clear()
        train_each([each])
        dist.all_reduce(total := torch.tensor(sum(counts)))
        args = ml.load_config(each)
        assert counts, "every rank owns some"
        assert args.adaptation.lora or total == MATRICES * (2 if args.checkpoint.load else 4), "and no two the same"


def check_layouts(folder, ranks, layouts):
    """One whose name says so resumes step 2 of the one before it, and one process resumes the first.

    They also keep a running average of the weights and of the router's bias, and validate it half way.
    """
    common = {"ema_decay": 0.75, "moe_bias_update_rate": 0.01, "eval_iters": 1, "eval_interval": 2, "split": "9,1,0"}
    run(folder, **common)
    runs = {}
    for (before, _), (name, keys) in itertools.pairwise([("alone", {}), *layouts.items()]):
        runs[name] = common | keys | ({"load": folder / f"{before}-saved/global_step2"} if "resumed" in name else {})
    configs = [write_config(folder, name, **keys_of(folder, name, **keys)) for name, keys in runs.items()]
    on_ranks(ranks, f"{__name__}:train_and_count", configs)
    run(folder, "resumed alone", **common, load=folder / f"{next(iter(runs))}-saved/global_step2")

    expected = Checkpoint.open(folder / "alone-saved")
    for name in (*runs, "resumed alone"):
        actual, is_exact = Checkpoint.open(folder / f"{name}-saved"), "force_precision" not in runs.get(name, {})
        for metric in ("train/lm_loss", "validation_ema/lm_loss"):
            losses, alone = series(folder / name, metric), series(folder / "alone", metric)
            assert losses == pytest.approx(alone[-len(losses) :], abs=1e-4 if is_exact else 0.05), (name, metric)
        assert actual.shapes == expected.shapes
        for tensor in expected.shapes if is_exact else ():
            for kind in expected.kinds_of(tensor):
                values = expected.read(tensor, kind)
                assert (actual.read(tensor, kind) - values).norm() <= 1e-3 * values.norm() + 1e-5, (name, tensor, kind)


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one_and_it_moves_between_them(tmp_path):
    layouts = {
        "zero 1": zero(1),
        "resumed zero 3": zero(3),
        "zero 2": zero(2),
        "resumed tensor": TP2,
        "pipeline": PP2,
        "resumed experts": EP2,
    }
    check_layouts(tmp_path, 2, layouts)


@pytest.mark.slow
@pytest.mark.wide
def test_four_ranks_give_the_run_of_one(tmp_path):
    offload = {"offload_optimizer": {"device": "cpu"}}
    layouts = {
        "tensor and pipeline": TP2 | PP2 | {"sequence_parallel": True},
        "resumed tensor and zero 3": TP2 | zero(3, **offload),
        "experts and offload": EP2 | zero(2, **offload),
        "resumed context and tensor": {"context_parallel_size": 2} | TP2,
        "pure bf16": EP2 | BF16 | zero(1) | {"pure_bf16": True},
    }
    check_layouts(tmp_path, 4, layouts)


@pytest.mark.slow
@pytest.mark.wide
def test_verify_accepts_muon_and_finds_a_fault_in_it(tmp_path):
    cases = {
        "fp32": RUN | EP2 | zero(1) | {"use_mup": True, "mup_base_hidden_size": 16, "ema_decay": 0.5},
        "fp16": RUN | FP16 | zero(3),
        "adapters": RUN | LORA | TP2,
        "faulty": RUN | {"fault": "muon_one_iteration_short"},
    }
    results = reports(2, tmp_path, cases)
    faulty = results.pop("faulty")["first_difference"]
    assert {name: each["first_difference"] or each["error"] for name, each in results.items()} == dict.fromkeys(results)
    assert faulty["check"] == "update" and faulty["name"].endswith(".weight")
    assert results["fp32"]["checks"]["update"]["tolerance"] < 2e-3 < results["fp16"]["checks"]["update"]["difference"]
