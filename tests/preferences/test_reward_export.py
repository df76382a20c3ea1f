"""A reward model in transformers gives the rewards that training logged."""

import pytest
import torch
import transformers

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import load_config
from megatron_lite.inference.loading import load
from megatron_lite.interop.hf_export import export_model
from megatron_lite.interop.remote_code.exporting import export_with_code
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.preferences.cases import row, run_keys, write_rows
from tests.support import series, train_here

LLAMA = {"attention_config": "global", "norm": "rmsnorm", "activation": "swiglu", "ffn_hidden_size": 32}
LLAMA |= {"use_bias_in_attn_linear": False, "use_bias_in_mlp": False, "no_weight_tying": True}


@pytest.mark.parametrize("keys", [LLAMA, pytest.param({}, marks=pytest.mark.wide)], ids=["llama", "hybrid"])
def test_transformers_gives_the_logged_rewards(tmp_path, monkeypatch, keys):
    pair = row("rm", 123)
    data = {"data_path": None, "split": None, "valid_data_paths": write_rows(tmp_path / "one.jsonl", [pair])}
    data["train_data_paths"] = run_keys(tmp_path, "rm")["data_path"]
    logs = train_here(tmp_path, **run_keys(tmp_path, "rm", **keys, **data, eval_iters=1, save=tmp_path / "saved"))
    checkpoint, out = Checkpoint.open(tmp_path / "saved"), tmp_path / "out"
    (tmp_path / "use.yml").write_text(f"load: {tmp_path / 'saved'}")
    load(load_config(tmp_path / "use.yml"))
    assert any("is a reward model" in each for each in notices_so_far())
    if keys:
        assert export_model(checkpoint, out) == "LlamaForSequenceClassification"
    else:
        with pytest.raises(ConfigError, match="--remote-code"):
            export_model(checkpoint, out)
        assert export_with_code(checkpoint, out) == "MegatronLiteForSequenceClassification"
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    model = transformers.AutoModelForSequenceClassification.from_pretrained(out, trust_remote_code=not keys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=False)
    for side in ("chosen", "rejected"):
        with torch.no_grad():
            reward = model(**tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_tensors="pt")).logits
        assert reward.item() == pytest.approx(series(logs, f"validation/{side}_reward")[-1], abs=1e-5)
