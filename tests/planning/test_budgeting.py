"""Times, the keys that save memory, and models of a matching size."""

import json
import shlex

import pytest
import torch
import yaml

import megatron_lite
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.loading import parse_override
from megatron_lite.model.build import declare
from megatron_lite.model.initialization import ones
from megatron_lite.planning import make_plan
from megatron_lite.planning.hardware import find_gpu, gpu_like
from megatron_lite.planning.timing import TimeModel
from megatron_lite.planning.tracing import trace_block
from megatron_lite.planning.workload import ModelStatistics, Workload
from tests.support import train_here, write_config

LLAMA = yaml.safe_load("""{
    attention_config: flash, pos_emb: rotary, norm: rmsnorm, activation: swiglu, no_weight_tying: true,
    use_bias_in_attn_linear: false, use_bias_in_mlp: false, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    precision: bfloat16, compile: true, zero_optimization: {stage: 3}, train_micro_batch_size_per_gpu: 2
}""")
LLAMA_8B = LLAMA | {"num_kv_heads": 8, "ffn_hidden_size": 14336, "seq_length": 8192, "padded_vocab_size": 128256}
OLMO = LLAMA | {"seq_length": 4096, "padded_vocab_size": 100352, "qk_norm": "full", "norm_placement": "after", "gas": 4}
OLMO_7B = OLMO | {"ffn_hidden_size": 11008}
OLMO_1B = OLMO | {"num_layers": 16, "hidden_size": 2048, "num_attention_heads": 16, "ffn_hidden_size": 8192}
OLMO_1B["train_micro_batch_size_per_gpu"] = 4
UNFUSED = dict.fromkeys(("mamba_inner_func_fusion", "mamba_selective_scan_fusion", "mamba_causal_conv_fusion"), False)
KEEPING_ALL = {"checkpoint_activations": False, "partition_activations": False}


def speed(keys, configs=(), gpu="H100"):
    """Tokens per second on each of 8 GPUs."""
    args = load_config(configs, keys)
    work = Workload.of(ModelStatistics(args, torch.device("cuda")), args, 8)
    return work.sizes.tokens / 8 / sum(TimeModel(find_gpu(gpu)).step_time(work))


def plan_of(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_estimates_are_near_the_published_speeds():
    assert speed(OLMO_1B) == pytest.approx(55_000, rel=0.08)
    assert speed(OLMO_7B) == pytest.approx(10_000, rel=0.08)
    llama = LLAMA_8B | {"checkpoint_activations": True, "checkpoint_selectively": True}
    assert speed(llama | {"float8_recipe": "tensorwise"}) / speed(llama) == pytest.approx(8532 / 6667, rel=0.03)


def test_float8_pays_only_compiled_and_where_it_is_used():
    plain, float8 = speed(OLMO_7B), OLMO_7B | {"float8_recipe": "tensorwise"}
    assert speed(float8 | {"compile": False}) < plain < speed(float8 | {"float8_filter": ["*.mlp.*"]}) < speed(float8)
    assert speed(float8, gpu="A100") < speed(OLMO_7B, gpu="A100")


def test_activation_checkpointing_costs_what_it_repeats():
    full = OLMO_1B | {"checkpoint_activations": True}
    none, selective = speed(OLMO_1B), speed(full | {"checkpoint_selectively": True})
    assert 0.99 * none > selective > 1.15 * speed(full) > 1.15 * none * 3 / 4


def test_a_hybrid_lies_between_its_layer_types_and_an_unfused_scan_far_below():
    def seconds(pattern, **keys):
        return 1 / speed(KEEPING_ALL | {"attention_config": [[pattern, "all"]]} | keys, "hybrid-180m")

    attention, mamba = seconds(["flash"]), seconds(["mamba"])
    assert abs(mamba / attention - 1) > 0.1
    assert seconds(["mamba", "flash"]) == pytest.approx((attention + mamba) / 2, rel=0.01)
    assert seconds(["mamba"], **UNFUSED) > 20 * mamba


def test_a_layer_of_ones_own_costs_its_matmuls_its_passes_and_what_else_it_declares(tmp_path):
    class Mixer(megatron_lite.Sublayer):
        def __init__(self, build):
            super().__init__()
            self.weight = declare((32, 32), ones, "matrix")

        def forward(self, x, context):
            return (x @ self.weight).sin()

        def flops_per_token(self, seq_length):
            return 2 * 32 * 32 + 1000

    megatron_lite.register_mixer("sine", Mixer)
    args = load_config(write_config(tmp_path, attention_config=["sine"] * 2, ffn_config="none"))
    launches = trace_block(args, 0, args.layout, torch.float32, on_gpu=True).launches
    flops = {unit: sum(each.flops for each in launches if each.unit == unit) for unit in ("matmul", "fused")}
    assert flops == {"matmul": 3 * 16 * 2 * 32 * 32, "fused": 3 * 16 * 1000}
    stream, weight = 16 * 32 * 4, 32 * 32 * 4
    assert [each[2:] for each in launches if each.unit == "matmul"] == [(2 * stream, weight)] * 3
    assert ("vector", 0, 2 * stream, 0) in launches


def test_a_layer_that_reads_values_leaves_the_rest_of_the_plan(tmp_path, capsys):
    class Mixer(megatron_lite.Sublayer):
        def __init__(self, build):
            super().__init__()

        def forward(self, x, context):
            return x * x.max().item()

    megatron_lite.register_mixer("peek", Mixer)
    assert main(["plan", str(write_config(tmp_path, attention_config=["peek"] * 2)), "--gpu", "H100"]) == 0
    shown = capsys.readouterr()
    assert shown.err.count("the layer 'peek' cannot run") == 1
    assert "2 peek" in shown.out and "tokens per step  128" in shown.out and "memory per rank" not in shown.out


def test_the_key_that_saves_memory_is_named_and_saves_as_much_as_it_says():
    keys = UNFUSED | KEEPING_ALL
    plan = make_plan(load_config("hybrid-180m", keys), gpu_name="H100")
    peaks = [each["peak_memory_bytes"] for each in plan["memory_savings"]]
    (fusion,) = (each for each in plan["memory_savings"][:2] if each["keys"] == {"mamba_inner_func_fusion": True})
    fused = make_plan(load_config("hybrid-180m", keys | fusion["keys"]), gpu_name="H100")

    assert peaks == sorted(peaks) and plan["keys_that_fit"]["mamba_inner_func_fusion"]
    assert fusion["peak_memory_bytes"] == fused["peak_memory_bytes"] < plan["peak_memory_bytes"] / 10
    assert fusion["step_seconds"] == fused["time"]["step_seconds"]
    # A loop over the tokens takes as long for any micro-batch, so here checkpointing is the faster way to fit.
    assert plan["layouts"][0]["recomputation"] != "none"


def test_a_given_rate_sets_the_time(capsys):
    for device in (["--gpu", "A100"], []):
        plan = plan_of(capsys, "pythia-70m", "--world-size=2", "--tokens-per-sec-per-gpu=50k", *device)
        assert plan["time"]["run_seconds"] == pytest.approx(plan["steps"] * plan["tokens_per_step"] / 100_000)


def test_an_earlier_runs_logs_set_the_time(tmp_path, capsys):
    train_here(tmp_path, train_iters=4)
    config = tmp_path / "run.yml"
    logs = tmp_path / load_config(config).logging.log_dir
    lines = [{"step": step, "runtime/iteration_time": each} for step, each in enumerate((90, 2, 3, 70), start=1)]
    (logs / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    capsys.readouterr()

    def seconds(*arguments):
        return plan_of(capsys, config, "--measured", logs, *arguments)["time"]["step_seconds"]

    assert seconds() == pytest.approx(3)
    assert 4.5 < seconds("--set", "num_layers=4", "--set", "attention_config=[[[mamba, global], 2]]") < 6
    assert main(["plan", str(config), "--measured", str(logs), "--gpu", "H100"]) == 2
    assert "on a CPU" in capsys.readouterr().err

    record = json.loads((logs / "run.json").read_text())
    next(iter(record["stages"].values()))["hardware"]["gpu"] = "NVIDIA A100-SXM4-40GB"
    (logs / "run.json").write_text(json.dumps(record))
    assert plan_of(capsys, config, "--measured", logs)["device"] == "A100-40GB" and seconds() == pytest.approx(3)
    assert gpu_like("NVIDIA H100 80GB HBM3").name == "H100" and gpu_like("NVIDIA A10G") is None

    (logs / "metrics.jsonl").write_text(json.dumps(lines[0]))
    for folder, advice in ((logs, "a few more"), (tmp_path / "absent", "give the log_dir")):
        assert main(["plan", str(config), "--measured", str(folder)]) == 2
        assert advice in capsys.readouterr().err


def test_the_suggested_models_have_the_size_that_was_asked_for(capsys):
    assert main(["plan", "hybrid-180m", "--match-parameters", "370M", "--match-flops", "pythia-410m"]) == 0
    lines = capsys.readouterr().out.splitlines()
    flags = [shlex.split(lines[at + 1])[2::2] for at, line in enumerate(lines) if line.startswith("# nearest")]
    models = [load_config("hybrid-180m", dict(map(parse_override, each)) | {"seq_length": 2048}) for each in flags]
    plans = [make_plan(each.with_keys(train_micro_batch_size_per_gpu=None)) for each in models]
    pythia = make_plan(load_config("pythia-410m"))["flops_per_token"]["model"]

    assert [each["parameters"] for each in plans[:2]] == pytest.approx([370e6] * 2, rel=0.1)
    assert [each["flops_per_token"]["model"] for each in plans[2:]] == pytest.approx([pythia] * 2, rel=0.06)
    wide, deep = models[0].model, models[1].model
    assert (wide.num_layers, wide.hidden_size / wide.num_attention_heads) == (24, 64)
    assert deep.hidden_size == 768 and deep.attention_config.count("flash") == deep.num_layers / 6

    assert main(["plan", "demo", "--match-parameters", "lots"]) == 2
    assert "such as 160M" in capsys.readouterr().err
