"""`plan` counts context parallelism, and searches it."""

import pytest

from megatron_lite.config import load_config
from megatron_lite.planning import make_plan
from megatron_lite.planning.text import plan_lines
from tests.support import write_config

ATTENTION = {"attention_config": ["flash"] * 2, "num_attention_heads": 2, "train_micro_batch_size_per_gpu": 1}


def plan(folder, ranks, *options, **keys):
    return make_plan(load_config(write_config(folder, **ATTENTION | keys)), ranks, *options)


def test_it_shards_as_data_parallelism_does_and_sends_queries_keys_values_and_outputs(tmp_path):
    keys = {"zero_optimization": {"stage": 1}, "seq_length": 1024}
    data, context = plan(tmp_path, 2, **keys), plan(tmp_path, 2, context_parallel_size=2, **keys)
    assert (context["layout"]["context"], context["layout"]["data"], context["layout"]["accumulation"]) == (2, 1, 8)
    assert context["memory"]["bytes"]["optimizer"] == data["memory"]["bytes"]["optimizer"]
    # Half of four tensors of 512 x 32, in two passes, two layers and eight rows.
    assert context["sent_bytes_per_step"] == data["sent_bytes_per_step"] | {"context": 4 * 512 * 32 * 4 / 2 * 2 * 2 * 8}
    (saving,) = (each for each in plan(tmp_path, 2, seq_length=1 << 18)["memory_savings"] if "context" in str(each))
    assert saving["keys"]["context_parallel_size"] == 2 and saving["keys"]["gradient_accumulation_steps"] == 8


def test_the_search_uses_it_only_where_a_row_is_too_long_or_rows_too_few(tmp_path):
    roomy = plan(tmp_path, 2, "H100", seq_length=1 << 16)
    assert {each["context"] for each in roomy["layouts"]} == {1}
    assert 2 in {each["context"] for each in plan(tmp_path, 2, "H100", train_batch_size=1)["layouts"]}

    whole = next(each for each in roomy["layouts"] if each["data"] == 2)
    tight = plan(tmp_path, 2, "H100", 0.8 * whole["peak_memory_bytes"] / 2**30, seq_length=1 << 16)
    found = next(each for each in tight["layouts"] if each["context"] == 2)
    assert found["recomputation"] == "none" and any(line.startswith(" CP  TP") for line in plan_lines(tight))
    args = load_config(tmp_path / "run.yml", found["keys"] | {"device": "cuda"})
    assert make_plan(args, 2)["peak_memory_bytes"] == pytest.approx(found["peak_memory_bytes"])
