import shutil

import pytest

from megatron_lite.config import load_config
from megatron_lite.config.loading import load_variant
from megatron_lite.config.stored import storable_texts, stored_file_name
from megatron_lite.utils.errors import ConfigError

BASE = """\
num_layers: 2
hidden_size: 32
num_attention_heads: 4
seq_length: 16
attention_config: [mamba, global]
train_iters: 10
gas: 2
optimizer:
  type: adam
  params: {lr: 0.01, betas: [0.8, 0.9]}
"""


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.yml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)

    write(base=BASE)
    return write


def keys(*files, **overrides):
    return load_config(files, overrides | {"log_dir": "logs"}).resolved()


def refusal(*files, **overrides):
    with pytest.raises(ConfigError) as caught:
        load_config(files, overrides)
    return str(caught.value)


def test_a_chain_equals_the_same_overrides_on_the_command_line(write):
    write(
        deep__wide="extends: ../base.yml\nhidden_size: 64\ngradient-accumulation-steps: 3\nseed: 1",
        deep__last="seed: 2\nattention_config: [global, global]\nextends: wide\noptimizer: {params: {lr: 0.5}}",
    )
    changes = {"hidden_size": 64, "gas": 3, "seed": 2, "attention_config": "global", "optimizer.params.lr": 0.5}
    assert keys("deep/last.yml") == keys("base.yml", **changes)
    assert keys("deep/last.yml", seed=3)["seed"] == 3
    assert load_config("deep/last.yml").logging.log_dir == "logs/last"


def test_null_removes_a_key_and_short_forms_merge_as_blocks(write):
    write(
        tokens="extends: base\ntrain_iters: null\ntrain_tokens: 99\noptimizer: {params: {betas: null}}\nfp16: true",
        lion="extends: tokens\noptimizer: lion\nfp16: {loss_scale: 4}",
        plain="extends: lion\nfp16: false",
    )
    expected = {"train_iters": None, "train_tokens": 99, "optimizer": {"type": "lion", "params": {"lr": 0.01}}}
    assert keys("lion.yml") == keys("base.yml", **expected, fp16={"enabled": True, "loss_scale": 4})
    assert keys("plain.yml") == keys("base.yml", **expected, fp16=False)


def test_a_shipped_config_can_be_extended_by_a_file_of_its_name(write):
    write(demo="extends: demo\nseed: 5", other="extends: [pythia-70m, wandb]\nnum_layers: 6")
    assert keys("demo.yml")["hidden_size"] == 96 and keys("demo.yml")["seed"] == 5
    assert keys("other.yml") == keys("pythia-70m", "wandb")


def test_files_that_share_a_base_combine_their_changes(write):
    write(wide="extends: base\nhidden_size: 64", long="extends: base\ntrain_iters: 20", both="extends: [wide, long]")
    expected = keys("base.yml", hidden_size=64, train_iters=20)
    assert keys("both.yml") == keys("long.yml", "wide.yml") == keys("base.yml", "both.yml") == expected


def test_files_that_do_not_extend_each_other_conflict(write):
    write(a="seed: 1", b="\nseed: 2", open="extends: [a, b]", decided="extends: [a, b]\nseed: 3")
    for files in (["a.yml", "b.yml"], ["open.yml"]):
        message = refusal(*files)
        assert "one value in a.yml, line 1 and another in b.yml, line 2" in message and "`extends`" in message
    assert keys("decided.yml")["seed"] == 3


def test_a_variant_overrides_the_configs_but_its_copy_of_their_base_does_not(write):
    write(long="extends: base\ntrain_iters: 20\nseed: 1", seeded="seed: 2", variant="extends: [base, seeded]")
    run = load_variant(["long.yml"], "variant.yml", {}).run
    assert (run.train_iters, run.seed) == (20, 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a": "extends: b", "b": "seed: 1\nextends: a"},
            "extends (b.yml, line 2): this is a cycle, a.yml -> b.yml ->",
        ),
        ({"a": "extends: a.yml"}, "cycle, a.yml -> a.yml"),
        ({"a": "extends: d/b", "d__b": "extends: base"}, "(d/b.yml, line 1) is relative to that file. d/base: there"),
        ({"a": "extends: {file: base}"}, "extends (a.yml, line 1): give a file or a list"),
        ({"a": "extend: base"}, "Did you mean 'extends'?"),
        ({"a": "extends: b\nseed: 1", "b": "\n\nhiden_size: 3"}, "hiden_size (b.yml, line 3)"),
        ({"a": "extends: base\nhidden_size: -1"}, "hidden_size (a.yml, line 2)"),
        ({"a": "extends: base\noptimizer: {params: {lr: x}}"}, "params.lr (base.yml, line 8 and a.yml, line 2)"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(write, files, message):
    write(**files)
    assert message in refusal("a.yml")


def test_extends_is_no_override():
    assert "belongs in a config file" in refusal("base.yml", extends="base.yml")


def test_the_stored_copies_load_without_the_originals(write, tmp_path):
    write(mine__base="extends: ../base\noptimizer: {params: {lr: 1e-5}}\nwandb_group: '6e-4'")
    expected, texts = keys("mine/base.yml"), storable_texts(load_config("mine/base.yml").config_files)
    shutil.rmtree(tmp_path / "mine")
    (tmp_path / "base.yml").unlink()
    for number, (name, text) in enumerate(texts.items(), 1):
        (tmp_path / stored_file_name(number, name)).write_text(text)
    assert len(texts) == 2 and keys(*tmp_path.glob("*.yml")) == expected
