"""`export --remote-code`: the folder in transformers, held to the package's own model and kernels."""

import ast
import gzip
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

import megatron_lite as ml
from megatron_lite.cli import main
from megatron_lite.config.layers.registry import FFN_TYPES, MIXER_TYPES
from megatron_lite.interop.folding import Folding
from megatron_lite.interop.remote_code import bundle
from megatron_lite.interop.remote_code.folder import CODE_FILE, their_keys
from megatron_lite.interop.remote_code.source import model_code
from tests.interop.models import run
from tests.keys.rows.model import built
from tests.keys.test_keys import ROWS
from tests.support import ROOT, python

MIXERS = [*MIXER_TYPES, "none"]
EVERY_TYPE = {
    "num_layers": len(MIXERS),
    "attention_config": MIXERS,
    "ffn_config": [[*FFN_TYPES, "none"][(len(MIXERS) - 1 - depth) % 3] for depth in range(len(MIXERS))],
    "hidden_size": 32,
    "num_attention_heads": 4,
    "pos_emb": "rotary",
    "sliding_window_width": 6,
    "kv_lora_rank": 8,
    "qk_rope_head_size": 4,
    "mamba2_head_size": 8,
    "mamba2_state_size": 8,
    "mamba2_chunk_size": 8,
    "deltanet_key_head_size": 8,
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_router_type": "sigmoid",
    "moe_bias_update_rate": 0.01,
    "moe_shared_ffn_hidden_size": 16,
    "use_bias_in_mlp": False,
    "norm": "rmsnorm",
    "activation": "swiglu",
    "ffn_hidden_size": 48,
    "init_method_std": 0.1,
}
LEARNED = {
    "num_layers": 2,
    "attention_config": ["mamba2", "global"],
    "hidden_size": 32,
    "num_attention_heads": 4,
    "mamba2_head_size": 8,
    "no_weight_tying": True,
}
COMMON = {"seq_length": 64, "tokenizer_type": "CharLevelTokenizer"}
TOKENS = torch.randint(256, (2, 20), generator=torch.Generator().manual_seed(1))
PADDING = 7
SAMPLE = Path(__file__).with_name("remote_code_samples") / "format-1"


def export(folder, keys, *flags):
    """Every value is drawn anew, since zero biases and unit gains would hide a mix-up."""
    torch.manual_seed(0)
    model = ml.build_model(ml.load_config([], COMMON | keys)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    ml.save_model(model, folder / "ours")
    assert main(["export", str(folder / "ours"), str(folder / "hf"), "--remote-code", *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    return export(tmp_path_factory.mktemp("every"), EVERY_TYPE)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return export(tmp_path_factory.mktemp("learned"), LEARNED)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    return lambda folder, **options: hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def greedy(model, prompt, count):
    """Without a cache, and without padding."""
    for _ in range(count):
        prompt = torch.cat([prompt, model(prompt[None])[0, -1:].argmax(-1)])
    return prompt[-count:]


def record_of(checkpoint):
    model = ml.load_model(checkpoint)
    logits = model(TOKENS)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())
    loss.backward()
    with torch.no_grad():
        continuations = torch.stack([greedy(model, TOKENS[0], 10), greedy(model, TOKENS[1, PADDING:], 10)])
    assert len(continuations.unique()) > 4
    return {
        "tokens": TOKENS,
        "padding": PADDING,
        "greedy": continuations,
        "logits": logits.detach(),
        "loss": loss.detach(),
        "gradients": {name: weight.grad for name, weight in model.named_parameters()},
        "parameters": model.parameter_count,
        "fp32": [name for name, spec in model.specs.items() if spec.fp32],
    }


def assert_same_model(first, second):
    first, second = ml.load_model(first), ml.load_model(second)
    assert first.config.function() == second.config.function()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_model_of_every_type_works_with_torch_and_transformers_alone(every_type, tmp_path, capsys):
    torch.save(record_of(every_type / "ours"), tmp_path / "record.pt")
    user = Path(__file__).with_name("remote_code_user.py")
    places = (every_type / "hf", tmp_path / "record.pt", tmp_path / "saved")
    assert python(user, *places, env={"HF_MODULES_CACHE": str(tmp_path / "modules")}).stdout == "done\n"

    run(capsys, "import", tmp_path / "saved", tmp_path / "back")
    assert_same_model(tmp_path / "back", every_type / "ours")
    assert ml.load_tokenizer(tmp_path / "back").encode("Hi") == [72, 105]


def test_the_file_has_only_its_models_layers_in_the_packages_own_words(every_type, learned):
    tree = ast.parse(code := (learned / "hf" / CODE_FILE).read_text())
    classes = {each.name for each in tree.body if isinstance(each, ast.ClassDef)}
    assert {"Mamba2", "Attention", "MLP"} <= classes and not {"Mamba", "LatentAttention", "MoE"} & classes
    source = (ROOT / "megatron_lite/model/mixers/mamba2.py").read_text()
    assert source[source.index("    def forward(") : source.index("    def flops_per_token(")].strip() in code

    tree = ast.parse((every_type / "hf" / CODE_FILE).read_text())
    names = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
    assert not names & {"os", "sys", "subprocess", "socket", "pickle", "importlib", "open", "eval", "exec"}
    python("-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", every_type / "hf" / CODE_FILE)


def test_padding_packing_and_hidden_states_with_learned_positions(learned, every_type, load):
    theirs, ours = load(learned / "hf"), ml.load_model(learned / "ours")
    load(every_type / "hf")  # a second file with the same operators, beside the package's
    first, second = ours(TOKENS[:1, :PADDING]), ours(TOKENS[:1, PADDING:])
    is_second = (torch.arange(20) >= PADDING)[None]
    positions = torch.arange(20)[None] - PADDING * is_second
    close = torch.testing.assert_close
    close(theirs(TOKENS[:1], attention_mask=is_second).logits[:, PADDING:], second)
    close(theirs(TOKENS[:1], attention_mask=~is_second).logits[:, :PADDING], first)
    close(theirs(TOKENS[:1], position_ids=positions).logits, torch.cat([first, second], 1))

    output = theirs(TOKENS, output_hidden_states=True, logits_to_keep=2)
    assert len(output.hidden_states) == 3
    close(output.hidden_states[0], ours.embedding.weight[TOKENS] + ours.embedding.positions[:20])
    close(output.hidden_states[-1] @ ours.head.weight.T, ours(TOKENS))
    close(output.logits, ours(TOKENS)[:, -2:])


def test_it_trains_in_transformers_and_comes_back(learned, load, tmp_path, capsys):
    theirs = load(learned / "hf").train()
    plain = torch.autograd.grad(theirs(TOKENS, labels=TOKENS).loss, [*theirs.parameters()])
    passes = []
    theirs.model.blocks["0"].register_forward_pre_hook(lambda *_: passes.append(1))
    theirs.activation_checkpointing_enable()
    theirs(TOKENS, labels=TOKENS).loss.backward()
    assert len(passes) == 2
    torch.testing.assert_close(tuple(weight.grad for weight in theirs.parameters()), plain)

    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, learning_rate=0.01, use_cpu=True, save_strategy="no")
    trainer = hf.Trainer(theirs, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1
    theirs.save_pretrained(tmp_path / "tuned")
    run(capsys, "import", tmp_path / "tuned", tmp_path / "back")
    torch.testing.assert_close(ml.load_model(tmp_path / "back")(TOKENS), theirs.eval()(TOKENS).logits)

    fresh = hf.AutoModelForCausalLM.from_config(theirs.config, trust_remote_code=True)
    assert float(fresh(TOKENS, labels=TOKENS).loss.detach()) == pytest.approx(6.24, abs=0.1)  # ln 512


def test_what_it_cannot_do_is_refused(learned, load, tmp_path):
    theirs, gap = load(learned / "hf"), (torch.arange(20) != 5).expand(2, -1)
    places = {"model.embedding": "cpu", "model.blocks": "disk", "model.head": "cpu"}
    refusals = {
        "on one device": lambda: load(learned / "hf", device_map=places, offload_folder=tmp_path)(TOKENS),
        "has a gap": lambda: theirs(TOKENS, attention_mask=gap),
        "pad on the left": lambda: theirs.generate(TOKENS, attention_mask=gap.cumprod(1), max_new_tokens=2),
        "must have shape": lambda: theirs(TOKENS, attention_mask=gap[:, 1:]),
        "position_ids must count": lambda: theirs(TOKENS, position_ids=torch.arange(3, 23)[None]),
        "inputs_embeds": lambda: theirs(inputs_embeds=torch.zeros(2, 3, 32)),
        "output_attentions": lambda: theirs(TOKENS, output_attentions=True),
        "cannot use a DynamicCache": lambda: theirs(TOKENS, past_key_values=hf.DynamicCache()),
        "Assisted decoding": lambda: theirs.generate(TOKENS[:1], prompt_lookup_num_tokens=2, max_new_tokens=2),
        "vocabulary is fixed": lambda: theirs.resize_token_embeddings(600),
        "hidden_size cannot be changed": lambda: load(learned / "hf", hidden_size=64),
    }
    for message, attempt in refusals.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            attempt()


def test_import_runs_no_code_and_refuses_a_folder_that_was_changed(learned, tmp_path, capsys):
    def changed(name, keys=None, tensors=None):
        folder = shutil.copytree(learned / "hf", tmp_path / name)
        written = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(keys(written) if keys else written))
        if tensors:
            save_file(tensors(load_file(learned / "hf/model.safetensors")), folder / "model.safetensors")
        return folder

    def refusal(folder):
        return run(capsys, "import", folder, tmp_path / "out", expect=2).err

    def with_key(**own):
        return lambda written: written | {"megatron_lite_keys": written["megatron_lite_keys"] | own}

    (changed("code") / CODE_FILE).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "is not as it was exported" in refusal(tmp_path / "code")
    run(capsys, "import", tmp_path / "code", tmp_path / "back", "--no-check")
    assert_same_model(tmp_path / "back", learned / "ours")
    assert not (tmp_path / "ran").exists()

    assert "is not as it was exported" in refusal(changed("key", with_key(layernorm_epsilon=0.5)))
    assert "unknown here: novelty" in refusal(changed("newer", with_key(novelty=1)))
    assert "format_version is 2" in refusal(changed("format", lambda written: written | {"format_version": 2}))
    assert "has extra, for which" in refusal(changed("more", tensors=lambda all: all | {"extra": torch.ones(1)}))
    cut = changed("cut", tensors=lambda all: {name: each[1:].clone() for name, each in all.items()})
    assert "its model needs [512, 32]" in refusal(cut)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_format_1_is_still_imported_and_still_runs(load, tmp_path, capsys):
    """The sample stays as it was written. Its logits are those of the model that it was exported from."""
    folder = shutil.copytree(SAMPLE, tmp_path / "hf")
    (folder / CODE_FILE).write_bytes(gzip.decompress((SAMPLE / f"{CODE_FILE}.gz").read_bytes()))
    tokens, logits = map(torch.tensor, json.loads((SAMPLE / "expected.json").read_text()))
    run(capsys, "import", folder, tmp_path / "ours")
    torch.testing.assert_close(ml.load_model(tmp_path / "ours")(tokens)[0, -1], logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(load(folder)(tokens).logits[0, -1], logits, atol=1e-4, rtol=1e-4)


def test_an_export_in_16_bits_keeps_the_recurrences_own_parameters(tmp_path):
    tensors = load_file(export(tmp_path, LEARNED, "--precision", "bfloat16") / "hf/model.safetensors")
    assert {name.rpartition(".")[2] for name, each in tensors.items() if each.dtype == torch.float32} == {"A_log", "D"}


def test_a_plugins_layer_is_refused_by_name(tmp_path, capsys):
    ml.load_plugin(plugin := ROOT / "examples/min_gru.py")
    keys = COMMON | {"num_layers": 1, "hidden_size": 16, "attention_config": "min_gru"}
    ml.save_model(ml.build_model(ml.load_config([], keys)), tmp_path / "ours")
    said = run(capsys, "export", tmp_path / "ours", tmp_path / "hf", "--remote-code", "--plugin", plugin, expect=2).err
    assert "'min_gru' is a plugin's" in said and not (tmp_path / "hf").exists()


def test_the_check_runs_the_file_that_was_written(learned, tmp_path, capsys, monkeypatch):
    text = bundle.Bundle.text
    monkeypatch.setattr(bundle.Bundle, "text", lambda self: text(self).replace("-self.A_log", "-2 * self.A_log"))
    assert "logits differ" in run(capsys, "export", learned / "ours", tmp_path / "hf", "--remote-code", expect=2).err


@pytest.mark.wide
def test_every_key_that_changes_the_model_travels(monkeypatch):
    configs = {json.dumps(row.changed): row.changed for row in ROWS if row.observation.run is built}
    assert len(configs) > 60
    tokens, modules = TOKENS[:, :12], {}
    for keys in configs.values():
        ours = built(keys)
        folding = Folding(ours.config)
        code = model_code(folding.plain)
        if code.text not in modules:
            module = modules[code.text] = ModuleType(f"exported_{len(modules)}")
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(code.text, vars(module))
        module = modules[code.text]
        config = module.MegatronLiteConfig(**json.loads(json.dumps(their_keys(folding.plain, code))))
        theirs = module.MegatronLiteForCausalLM(config).eval()
        weights = folding.fold(ours.state_dict().__getitem__)
        tied = {} if folding.plain.no_weight_tying else {"head.weight": weights("embedding.weight")}
        theirs.model.load_state_dict({name: weights(name) for name in ours.state_dict()} | tied)
        with torch.no_grad():
            prompt = theirs(tokens[:, :-1])
            logits = torch.cat([prompt.logits, theirs(tokens[:, -1:], cache=prompt.cache).logits], 1)
            torch.testing.assert_close(logits, ours(tokens), atol=1e-4, rtol=1e-4, msg=str(keys))
