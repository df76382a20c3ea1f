"""Files as people really save them give the same config; what is ambiguous is refused with its file and line."""

import codecs
import itertools
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.config.args import setting_keys
from megatron_lite.config.loading import parse_override
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far

CLEAN = """\
# Größe: a small model
num_layers: 2
hidden_size: 1000
num_attention_heads: 4
seq_length: 16
norm: rmsnorm
no_weight_tying: true
optimizer:
  type: adam
  params:
    lr: 0.0006
zero_optimization: {reduce_bucket_size: 500000000}
train_micro_batch_size_per_gpu: 2
gradient_accumulation_steps: 3
log_dir: logs/x
"""
AS_JSON = json.dumps(yaml.safe_load(CLEAN), indent="\t")


def read(tmp_path, content, name="model.yml", **overrides):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config([path], overrides)


def refusal(tmp_path, content, **overrides):
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, content, **overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.rstrip(),
        "---\n" + CLEAN,
        *(CLEAN.replace("0.0006", rate) for rate in ("6e-4", "6.e-4", "6E-4", "'6e-4'", '"0.0006"', ".0006")),
        *(CLEAN.replace("1000", size) for size in ("1_000", "'1000'", "1e3", "1000.0", "'1_000'")),
        *(CLEAN.replace("true", word) for word in ("True", "TRUE", "yes", "'true'")),
        CLEAN.replace("500000000", "5e8"),
        CLEAN.replace("rmsnorm", "RMSNorm").replace("adam", "Adam"),
        CLEAN.replace("num_layers", "num-layers").replace("gradient_accumulation_steps", "gas"),
        CLEAN + "num_kv_heads: None\nsave: null\nweight_decay: ~\nuse_mup: false\namp: {enabled: false}\n",
        CLEAN + "lr: 6e-4\nzero_stage: 0\noptimizer_type: Adam\n",
        CLEAN.replace("    lr: 0.0006", "    <<: {lr: 0.0006}"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("num_layers: 2", "num_layers\u00a0:\u202f2\u3000"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t# why\n\t\n"),
        CLEAN.replace("norm:", "\ufeffnorm:"),
        f"```yaml\n{CLEAN}```\n",
        f"---\n{CLEAN}---\n",
        "// a small model\n" + AS_JSON.replace("{\n", "{\n\t// why\n").replace('"logs/x"', '"logs/x",'),
        CLEAN + "num_layers: 2\nzero_optimization: {reduce_bucket_size: 5e8}\n",
        CLEAN.replace("  type: adam", "  type: adam\n  type: 'adam'"),
        CLEAN.replace("1000", "1,000").replace("500000000", "500 000 000").replace("rmsnorm", "' rmsnorm '"),
    ],
    ids=itertools.count(),
)
def test_spellings_give_the_same_config(tmp_path, content):
    assert read(tmp_path, content).resolved() == read(tmp_path, CLEAN).resolved()


def test_json_indented_with_tabs(tmp_path):
    assert read(tmp_path, AS_JSON, "model.json").resolved() == read(tmp_path, CLEAN).resolved()


@pytest.mark.parametrize("quote", [str, repr, json.dumps])
def test_a_value_keeps_its_own_characters(tmp_path, quote):
    name = "a b\U0001f680" if quote is repr else "a\u00a0b\tc\U0001f680"
    assert read(tmp_path, CLEAN + f"wandb_group: {quote(name)}\n").logging.wandb_group == name


def test_a_variable_is_kept_as_written_and_that_is_said(tmp_path):
    assert read(tmp_path, CLEAN + "save: $SCRATCH/run\n").checkpoint.save == "$SCRATCH/run"
    assert "line 16" in notices_so_far()[0] and "not expanded" in notices_so_far()[0]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert read(tmp_path, CLEAN + "save: ~/runs").checkpoint.save == "/home/someone/runs"


BOMB = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 6}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "num_layers: 3\n", ["line 16", "twice", "line 2"]),
        (CLEAN + "num-layers: 3\n", ["line 16", "line 2", "num_layers"]),
        (CLEAN.replace("  type: adam", "  type: adam\n  type: sgd"), ["line 10", "'type' is given twice"]),
        (CLEAN.replace("  type", "\ttype"), ["line 9", "tab"]),
        ('{\n"a": 1\n"b": 2\n}', ["line 3", "comma missing at the end of line 2"]),
        (CLEAN.encode("latin-1"), ["line 1", "UTF-8"]),
        (CLEAN + "seed: 0123\n", ["line 16", "octal"]),
        (CLEAN + "seed: !!python/object/apply:os.getpid []\n", ["line 16", "tag"]),
        (CLEAN + "---\nseed: 1\n", ["line 17", "single document"]),
        ("", ["no settings"]),
        ("- 1\n", ["line 1", "key: value"]),
        ("a: " + "[" * 5000, ["deeper than 32"]),
        ("a: &a [*a]", ["aliases"]),
        (BOMB, ["200,000 values"]),
        ("#" * 2**21, ["1,048,576 bytes"]),
        (CLEAN + "hiden_dropout: 0.1\n", ["line 16", "Did you mean 'hidden_dropout'?"]),
        (CLEAN.replace("lr:", "betass: [0, 0]\n    lr:"), ["optimizer.params.betass", "line 8", "'betas'?"]),
        (CLEAN + "fp16: {enabled: true, los_scale: 2}\n", ["fp16.los_scale", "'loss_scale'?"]),
        (CLEAN + "hidden_dropout: lots\n", ["hidden_dropout", "line 16", "number", "'lots'"]),
        (CLEAN + "train_iters: 2.5\n", ["train_iters", "integer"]),
        (CLEAN + "train_iters: true\n", ["train_iters", "true or false"]),
        (CLEAN + "min_lr: .nan\n", ["min_lr", "finite"]),
        (CLEAN + "activation: gleu\n", ["activation", "'gelu'"]),
        (CLEAN.replace("norm: ", "norm:"), ["line 6:", "space after the colon"]),
        (CLEAN.replace("num_layers: ", "num_layers:"), ["line 2:", "space after the colon"]),
        (CLEAN.replace("    lr: ", "    eps:1e-8\n    lr: "), ["line 11:", "space after the colon"]),
        (CLEAN.replace("norm: ", "norm = "), ["line 6:", "not `key = value`"]),
        (CLEAN.replace("norm: ", "norm "), ["line 6:", "no colon"]),
        (CLEAN.replace("norm: ", "norm\uff1a"), ["line 6:", "full-width colon"]),
        (CLEAN.replace("norm: ", "// why\nnorm: "), ["line 6:", "begins with #"]),
        (CLEAN.replace("norm: ", "<<<<<<< HEAD\nnorm: "), ["line 6:", "merge conflict"]),
        (CLEAN.replace("rmsnorm", '"rmsnorm'), ["line 6:", "quote is opened"]),
        (CLEAN.replace("rmsnorm", '"rmsnorm').replace("true", '"true"'), ["line 6:", "quote is opened"]),
        (CLEAN.replace("rmsnorm", "\u201crmsnorm\u201d"), ["line 6:", "typographic quotes"]),
        (CLEAN.replace("norm:", "norm\u200b:"), ["line 6:", "U+200B"]),
        (CLEAN.replace("500000000}", "500000000"), ["line 12:", "bracket is opened"]),
        (CLEAN.replace("0.0006", "0,0006"), ["optimizer.params.lr", "decimal point"]),
        (AS_JSON.removesuffix("}"), ["line 1:", "bracket is opened"]),
        (AS_JSON.replace("16,", "16, // why"), ["line 5:", "begins with #"]),
        ("{seed: 1,\n split: 98,1,1}", ["line 2:", "comma before 1", "quotes"]),
        (CLEAN + 'save: "C:\\data"\n', ["line 16:", "single quotes"]),
        (CLEAN + "reinitialize: *.mlp.*\n", ["line 16:", "begins with * in quotes"]),
        (CLEAN + "wandb_group: 1.10\n", ["line 16", "in quotes"]),
        (CLEAN + "wandb_group: no\n", ["line 16", "in quotes"]),
    ],
    ids=itertools.count(),
)
def test_what_is_wrong_is_refused_with_its_place(tmp_path, content, words):
    message = refusal(tmp_path, content)
    assert "model.yml" in message
    assert [word for word in words if word not in message] == [], message


def test_merging(tmp_path):
    (tmp_path / "a.yml").write_text(CLEAN.replace("log_dir: logs/x\n", ""))
    (tmp_path / "b.yaml").write_text("hidden-size: 1_000\nseed: 7\n")
    (tmp_path / "c.yml").write_text("\nhidden-size: 64\n")
    merged = load_config([tmp_path / "a", tmp_path / "b"])
    assert (merged.run.seed, merged.logging.log_dir) == (7, "logs/a")
    assert merged.config_files["b.yaml"] == "hidden-size: 1_000\nseed: 7\n"
    with pytest.raises(ConfigError, match=r"'hidden_size' .*a\.yml, line 3 .*c\.yml, line 2"):
        load_config([tmp_path / "a", tmp_path / "c"])
    assert load_config([tmp_path / "a", tmp_path / "c"], {"hidden-size": 8}).model.hidden_size == 8
    with pytest.raises(ConfigError, match="Did you mean the shipped 'mamba-160m'"):
        load_config("mamba160m")


def test_overrides_are_yaml_with_dotted_keys(tmp_path):
    assignments = ["optimizer.params.betas=[0.5, 0.6]", "fp16.enabled=true", "gas=5", "norm=null", "wandb_group=a=b"]
    args = read(tmp_path, CLEAN, **dict(map(parse_override, assignments)))
    params = args.optimization.choice.params
    assert (params.lr, params.betas, args.precision.format) == (6e-4, (0.5, 0.6), "fp16")
    assert (args.batch_sizes(1).accumulation, args.model.norm, args.logging.wandb_group) == (5, "layernorm", "a=b")
    texts = ["try #2", "*.mlp.*", "@all", "5%"]
    assert [parse_override(f"comment={text}")[1] for text in texts] == texts
    assert "no keys" in refusal(tmp_path, CLEAN, **{"norm.kind": 1})
    with pytest.raises(ConfigError, match="key=value"):
        parse_override("train_iters")


def test_a_config_is_frozen_and_survives_the_trip_to_a_rank(tmp_path):
    args = read(tmp_path, CLEAN)
    with pytest.raises(AttributeError):
        args.run = None
    with pytest.raises(ValueError, match="frozen"):
        args.run.seed = 3
    copy = NeoXArgs.from_json(args.to_json())
    assert (copy.resolved(), copy.config_files) == (args.resolved(), args.config_files)


seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["all", "mamba"])
)
inner_keys = st.sampled_from(["type", "params", "lr", "enabled", "stage", "x"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(inner_keys, inner), max_leaves=5
)


@seeded
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 4), st.binary(max_size=4) | st.sampled_from(
    [b"[", b"{", b"*a", b"&a ", b"!!int ", b": ", b"? ", b'"\\U', b"<<: ", b"- ", b"\n", b"0x", b"_"]
)), min_size=1, max_size=3))  # fmt: skip
def test_a_damaged_file_gives_our_error_or_what_pyyaml_reads(tmp_path_factory, edits):
    content = bytearray(CLEAN.encode())
    for position, removed, inserted in edits:
        content[position : position + removed] = inserted
    try:
        args = read(tmp_path_factory.getbasetemp(), bytes(content))
    except ConfigError:
        return
    for key, value in yaml.safe_load(content.decode()).items():
        if isinstance(value, int) and key in setting_keys() and (args.has_model or key in args.resolved()):
            assert args.resolved()[key] in (value, str(value))


@seeded
@given(st.dictionaries(st.sampled_from(sorted(setting_keys())), values, min_size=1, max_size=2))
def test_any_value_of_any_key_is_taken_or_gives_our_error(tmp_path_factory, keys):
    try:
        args = read(tmp_path_factory.getbasetemp(), CLEAN + "train_iters: 5\n", **keys)
        args.check_trainable(2)
    except ConfigError as error:
        assert "model.yml" in str(error) or any(key in str(error) for key in keys)
    else:
        assert NeoXArgs.from_json(args.to_json()).resolved() == args.resolved()
