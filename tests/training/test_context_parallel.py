"""Context parallelism changes no result, and divides the activations."""

import re

import pytest
import torch
import torch.distributed as dist

import megatron_lite as ml
from megatron_lite.model import Context
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.mesh import Group
from megatron_lite.training.lookup import batch_of_step
from tests.inference.conftest import task_folder  # noqa: F401
from tests.inference.test_during_training import recorded, without_errors
from tests.monitoring.test_probes import probe
from tests.ranks import train_each
from tests.support import ROOT, metric_lines, on_ranks, run_record, series, train_here, write_config, write_corpus
from tests.training import objectives
from tests.training.test_layouts import FP16, PP2, RECOMPUTE, SP, TP2, zero
from tests.verification.running import reports

pytestmark = pytest.mark.slow

CP2, CP4 = ({"context_parallel_size": size, "train_micro_batch_size_per_gpu": 2} for size in (2, 4))
COMMON = {"train_iters": 4, "train_batch_size": 4, "eval_iters": 1, "eval_interval": 4, "masked_target_ids": [32]}
COMMON |= {"document_masking": True}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_ffn_hidden_size": 8, "moe_aux_loss_weight": 0.1}
SIGMOID = {"type": "moe", "moe_router_type": "sigmoid", "moe_bias_update_rate": 0.05, "moe_z_loss_weight": 0.01}
HYBRID = EXPERTS | {
    "num_layers": 6,
    "attention_config": ["mamba", "global", "mamba2", "mla", "mamba3", "gated_deltanet"],
    "ffn_config": ["none", "moe", "none", "mlp", "none", SIGMOID],  # the first experts have Sinkhorn's router
    "kv_lora_rank": 8,
    "qk_rope_head_size": 4,
    "mamba2_head_size": 8,
    "mamba2_state_size": 8,
    "mamba2_chunk_size": 8,
    "mamba3_head_size": 8,
    "mamba3_state_size": 8,
    "deltanet_key_heads": 2,
    "deltanet_value_heads": 4,
    "deltanet_key_head_size": 8,
    "z_loss": 0.01,
    "log_logit_mean": True,
}
GROUPED = {"type": "global", "num_kv_heads": 1, "sliding_window_width": 5, "attention_output_gate": True}
MODELS = {
    "hybrid": HYBRID,
    # Three groups among two or four ranks, and a convolution that reaches back over more than one rank.
    "rarer": {
        "num_layers": 4,
        "attention_config": [
            GROUPED,
            {"type": "mamba", "mamba_dt_bc_norm": "rmsnorm", "mamba_conv_width": 7},
            {"type": "mamba2", "intermediate_size": 48, "mamba2_head_size": 4, "mamba2_groups": 3},
            {"type": "global", "num_attention_heads": 12, "num_kv_heads": 3, "head_size": 4, "qk_norm": "full"},
        ],
        "mamba2_state_size": 8,
        "mamba2_chunk_size": 8,
        "pos_emb": "alibi",
        "mtp_heads": 2,
    },
    "lora": {"pos_emb": "learned", "lora": {"rank": 2, "targets": ["mamba", "query", "projection", "mlp", "head"]}}
    | {"no_weight_tying": True},
    "unmasked": {"pos_emb": "sinusoidal", "attention_config": ["mamba2", "global"], "document_masking": False}
    | {"mamba2_head_size": 8, "mamba2_state_size": 8},
    "plugins": {"attention_config": ["min_gru", "global"], "ffn_config": ["routed", "sparse_mlp"]}
    | {"train_impl": "everything"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("context")


def load_plugins():
    objectives.register()
    for path in ("examples/min_gru.py", "tests/training/routed.py"):
        ml.load_plugin(ROOT / path)


@pytest.fixture(autouse=True)
def _plugins():
    load_plugins()


def with_plugins(configs):
    load_plugins()
    train_each(configs)


def alone(folder, model):
    if not (folder / model).exists():
        train_here(folder, model, **COMMON | MODELS[model] | {"train_micro_batch_size_per_gpu": 4})
    return folder / model


def assert_same(actual, expected, tolerance=1e-4):
    """Every metric that does not measure the machine."""
    names = {name for line in metric_lines(expected) for name in line if not name.startswith(("runtime/", "timers/"))}
    assert {"train/grad_norm", "train/tokens"} < names
    for name in names:
        assert series(actual, name) == pytest.approx(series(expected, name), tolerance, 1e-6), (actual.name, name)


def check(folder, ranks, runs):
    """`runs` maps a model's name and a layout's, joined by a hyphen, to that layout."""
    expected = {name: alone(folder, name.partition("-")[0]) for name in runs}
    configs = [write_config(folder, name, **COMMON | MODELS[expected[name].name] | runs[name]) for name in runs]
    said = on_ranks(ranks, f"{__name__}:with_plugins", configs).stderr
    for name in runs:
        assert_same(folder / name, expected[name])
    return said


def test_the_runs_clip_and_their_documents_cross_the_cut(folder):
    assert min(series(alone(folder, "hybrid"), "train/grad_norm")) > 0.25
    args = ml.load_config(folder / "hybrid.yml")
    rows = [row for step in range(1, 5) for row in batch_of_step(args, step, None)[0]]
    ends = {row.index(0) for row in rows if 0 in row}
    assert any(0 not in row for row in rows) and {6, 7, 12} <= ends  # before the cut, at it, and after it


def test_two_ranks(folder):
    runs = {"hybrid-cp2": CP2 | zero(1), "rarer-cp2": CP2 | RECOMPUTE, "lora-cp2": CP2 | zero(3), "plugins-cp2": CP2}
    on_whole_rows = re.findall(r"'(\w+)' does not set supports_context_parallel", check(folder, 2, runs))
    assert set(on_whole_rows) == {"min_gru", "routed"}
    assert "context 2, data 1, ZeRO 1," in run_record(folder / "hybrid-cp2")["summary"]["layout"]


def test_with_tensor_and_pipeline_parallelism(folder):
    check(folder, 4, {"hybrid-cp2-tp2": CP2 | TP2, "hybrid-cp2-pp2": CP2 | PP2 | zero(1)})


@pytest.mark.wide
def test_rarer_layouts(folder):
    selective = RECOMPUTE | {"checkpoint_selectively": True}
    runs = {
        "hybrid-sp": CP2 | TP2 | SP | zero(3) | selective,
        "hybrid-ep2": CP2 | zero(2) | {"expert_parallel_size": 2},
        "rarer-cp4": CP4,
        "plugins-sp": CP2 | TP2 | SP | RECOMPUTE,
        "unmasked-dp2": CP2 | zero(1, cpu_offload=True),
    }
    check(folder, 4, runs)


def compare_saved_activations(config):
    """The bytes that autograd keeps, with whole rows and with this rank's half of them."""
    args = ml.load_config(config)
    model, tokens = ml.build_model(args), torch.arange(512).view(2, 256) * 7 % 500
    weights = {weight.data_ptr() for weight in model.parameters()}

    def saved_bytes(cp):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        documents = (torch.arange(256, dtype=torch.int32) // 100).repeat(2, 1)
        context = Context((2, 256), documents, lambda output: output.cross_entropy(tokens).loss).sharded(cp)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model.head(model.transform(cp.own_tokens(tokens), context), context)
        return loss, sum(size for address, size in storages.items() if address not in weights)

    model.train()
    (loss, whole), (same_loss, half) = map(
        saved_bytes, (ContextParallel(), ContextParallel(Group.of(dist.group.WORLD)))
    )
    assert same_loss.item() == pytest.approx(loss.item(), rel=1e-6)
    assert 0.5 <= half / whole <= 0.6, (half, whole)


def test_a_rank_keeps_at_least_40_percent_less_for_the_backward_pass(tmp_path):
    config = write_config(tmp_path, **COMMON | HYBRID | CP2, seq_length=256)
    on_ranks(2, f"{__name__}:compare_saved_activations", config)


def test_a_run_resumes_on_one_rank_with_the_same_sources_sets_and_probes(tmp_path):
    paths = [str(write_corpus(tmp_path, f"{name}.jsonl", count)) for name, count in (("a", 40), ("b", 30), ("c", 3))]
    keys = COMMON | {"data_path": None, "split": None, "train_data_paths": paths[:2], "valid_data_paths": paths[:1]}
    keys |= {"valid_sets": {"set": paths[2]}, "eval_interval": 2, "probe_interval": 2, "char_level_ppl": True}
    expected = train_here(tmp_path, "alone", **keys)
    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved", "log_dir": tmp_path / "moved", "exit_interval": 2}
    on_ranks(2, "tests.ranks:train_each", [write_config(tmp_path, "cp2", **keys | CP2 | zero(2))])
    moved = train_here(tmp_path, "cp1", **keys)
    assert run_record(moved)["resume_count"] == 1
    assert {"data/a/lm_loss", "validation/set/bits_per_byte"} < {name for each in metric_lines(moved) for name in each}
    assert_same(moved, expected)
    for kind in ("activations", "gradients", "weights"):
        for name, wanted in probe(expected, 2)[kind].items():
            found = probe(moved, 2)[kind][name]
            assert (found["count"], found["norm"]) == (wanted["count"], pytest.approx(wanted["norm"], 1e-4, 1e-7))


@pytest.mark.wide
def test_verify(tmp_path):
    keys = EXPERTS | CP2 | {"num_layers": 2, "attention_config": ["global", "mamba2"], "document_masking": True}
    keys |= {"train_iters": None, "steps": 1}
    cases = {"fp16": keys | FP16 | {"hidden_dropout": 0.1}, "faulty": keys | {"fault": "convolution_stops_at_the_cut"}}
    fp16, faulty = reports(2, tmp_path, cases).values()
    assert fp16["agrees"], fp16["first_difference"]
    assert {"routing", "output", "input_gradient", "resumed_update"} <= fp16["checks"].keys()
    assert not faulty["agrees"] and faulty["first_difference"]["name"] == "blocks.1"


@pytest.mark.wide
def test_compiled_layers_and_tasks_during_training(tmp_path, task_folder):  # noqa: F811
    short = COMMON | EXPERTS | {"train_iters": 2, "eval_interval": 2}
    runs = {
        "compiled": short | {"eval_iters": 0, "moe_expert_interval": 1},
        "tasks": short | {"eval_tasks": ["cloze"], "eval_include_path": [task_folder], "inference_batch_tokens": 50},
    }
    configs = [write_config(tmp_path, name, **keys | CP2, compile=name == "compiled") for name, keys in runs.items()]
    on_ranks(2, "tests.training.test_expert_parallel:traced", configs)
    for name, keys in runs.items():
        assert_same(tmp_path / name, train_here(tmp_path, f"{name}-alone", **keys))
    assert without_errors(recorded(tmp_path / "tasks")[2])
