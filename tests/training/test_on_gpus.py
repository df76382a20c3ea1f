"""What only real GPUs can show of the engine, through the real command."""

import pytest
import torch

from tests.support import command, series, write_config

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL = {"device": "cuda", "precision": "bfloat16", "hidden_size": 512, "seq_length": 256, "train_iters": 6}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


def gradient_norms(folder, name, ranks, env=None, **keys):
    command("train", write_config(folder, name, **MODEL | keys), "--nproc", ranks, env=env)
    return series(folder / name, "train/grad_norm")


@needs_gpus(1)
def test_a_compiled_run_resumes_bit_for_bit_with_a_cold_cache(tmp_path):
    def run(name, cache, **keys):
        # Mamba blocks, since the backward pass of fused attention sums in no fixed order.
        keys |= {"attention_config": ["mamba"] * 2, "compile": True}
        return gradient_norms(tmp_path, name, 1, {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache)}, **keys)

    in_two_parts = {"save": tmp_path / "saved", "load": tmp_path / "saved", "exit_interval": 3}
    run("resumed", "first", **in_two_parts)
    assert run("resumed", "second", **in_two_parts) == run("unbroken", "first")


@needs_gpus(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
        {"zero_optimization": {"stage": 1, "overlap_comm": True}},
        {"model_parallel_size": 2},
        {"model_parallel_size": 2, "sequence_parallel": True},
        {"pipe_parallel_size": 2, "zero_optimization": {"stage": 1, "cpu_offload": True}},
    ],
    ids=["no persistent weights", "overlap_comm", "tensor", "sequence", "tied and offloaded"],
)
def test_work_on_other_streams_changes_no_result(tmp_path, layout):
    alone = gradient_norms(tmp_path, "alone", 1)
    assert gradient_norms(tmp_path, "two", 2, **layout) == pytest.approx(alone, rel=0.03)
