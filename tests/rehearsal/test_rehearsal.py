"""The GPU path of every shipped config, with no GPU. `python -m tests.rehearsal CONFIG` shows one in full."""

import pytest

from megatron_lite.config import load_config
from megatron_lite.config.finding import shipped_configs

pytestmark = [pytest.mark.wide, pytest.mark.slow]

MIXERS = {"num_layers": 5, "attention_config": ["mamba", "mamba2", "mamba3", "gated_deltanet", "flash"]}
ATTENTION = {"attention_config": [[["flash"], "all"]]}
MLA = {"attention_config": [[["mla"], "all"]], "num_kv_heads": None, "kv_lora_rank": 256}
BF16 = {"precision": "bfloat16", "fp16": None}
OTHER_RUNS = {
    "bf16": MIXERS | BF16,
    "fp32": MIXERS | {"precision": "fp32", "fp16": None},
    "tensor-parallel": MIXERS | {"model_parallel_size": 2, "qk_norm": "full"},
    "sequence-parallel": MIXERS | {"model_parallel_size": 2, "sequence_parallel": True, "qk_norm": "head"},
    "context-parallel": MIXERS | {"context_parallel_size": 2},
    "mla": MLA,
    "alibi": ATTENTION | {"pos_emb": "alibi", "seq_length": 1024},
    "dropout-selective": ATTENTION | {"hidden_dropout": 0.1, "attention_dropout": 0.1, "checkpoint_selectively": True},
    "float8": ATTENTION | BF16 | {"float8_recipe": "rowwise"},
}
"""Changes to hybrid-180m."""
PLAIN_AND_COMPILED = [{}, {"compile": True, "document_masking": True}]

RESIZED = {
    *(f"mamba-{size}" for size in ("370m", "790m", "1.4b", "2.8b")),
    *(f"pythia-{size}" for size in ("160m", "410m", "1b", "1.4b", "2.8b", "12b")),
    *("nemotron-h-8b", "nemotron-3-nano", "olmoe-1b-7b", "qwen3-next-80b"),
}
"""Other configs' layers at other widths. Those configs take every combination of the three switches."""
# Widths, `compile` and `document_masking` choose the kernels. Activation checkpointing only launches them again.
EVERY_CHOICE_OF_KERNELS = [
    {"compile": compile, "document_masking": masks, "checkpoint_activations": masks}
    for compile in (False, True)
    for masks in (False, True)
]


def check(choices, binaries, capabilities):
    assert [problem for binary in binaries for problem in binary.problems] == []
    assert [str(choice) for choice in choices if choice.backend in ("reference", "chunked")] == []
    # mamba_inner launches the kernels of the convolution and the scan.
    expected = {choice.operation for choice in choices if choice.backend == "triton"} - {"mamba_inner"}
    launched = {(binary.kernel.split(".")[0], binary.capability) for binary in binaries}
    assert launched >= {(operation, capability) for operation in expected for capability in capabilities}


@pytest.mark.parametrize("config", [name for name in shipped_configs() if load_config(name).has_model])
def test_a_shipped_config(apart, config):
    variants = [EVERY_CHOICE_OF_KERNELS] if config in RESIZED else []
    check(*apart("runs:rehearse", config, {}, *variants), (80, 90, 100))


@pytest.mark.parametrize("name", OTHER_RUNS)
def test_another_kind_of_run(apart, name):
    check(*apart("runs:rehearse", "hybrid-180m", OTHER_RUNS[name], PLAIN_AND_COMPILED, [90]), [90])


@pytest.mark.parametrize("keys", [MIXERS, MLA], ids=["mixers", "mla"])
def test_decoding(apart, keys):
    choices, binaries = apart("runs:rehearse_decoding", "hybrid-180m", keys, [90])
    check(choices, binaries, [90])


def test_spills_atomics_races_and_too_much_shared_memory_are_found(apart):
    problems = apart("planted:problems_of_bad_kernels")
    planted = {"_counts": "atomics", "_reverses": "spills", "_multiplies": "shared memory", "_shares": "refills"}
    for kernel, problem in planted.items():
        assert any(kernel in each and problem in each for each in problems), problems


def test_a_pointer_is_as_aligned_as_its_offset(apart):
    assert [apart("planted:specializations", offsets) for offsets in ([0, 4, 64], [0, 1])] == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("item", "_local_scalar_dense.* makes the host wait"),
        ("mask", "index.* makes the host wait"),
        ("list of rows", "makes the host wait"),
        ("constant", "_to_copy.* makes the host wait"),
        ("synchronize", "makes the host wait"),
        ("inside an operation", "_to_copy.* makes the host wait"),
        ("undeclared strides", "planted_transposed.* not as it declares"),
    ],
)
def test_a_mistake_in_a_layer_is_found(apart, mistake, message):
    with pytest.raises(AssertionError, match=rf"(Synchronization|AssertionError): [^\n]*{message}"):
        apart("planted:rehearse_with", mistake)


def test_without_a_compiler_mamba_2_is_refused_and_doctor_explains(apart):
    unforced, forced, in_the_api, exit_code, report = apart("planted:without_a_compiler")
    assert unforced.startswith("error: No fused kernel can do ssd")
    assert "triton: Triton needs a C compiler" in unforced
    assert unforced.endswith("--set kernel_backends.ssd=chunked")
    assert (forced, exit_code) == ("chunked", 1)
    assert in_the_api.startswith("chunked No fused kernel can do ssd")
    assert report.count("a run that needs it is refused") == 5
    assert report.splitlines()[-1].endswith(". Triton needs a C compiler.")


def test_a_broken_backend_yields_with_a_notice_unless_it_takes_the_gpu_with_it(apart):
    yielded, lost = (apart("planted:with_a_backend_that_raises", loses_the_gpu) for loses_the_gpu in (False, True))
    assert yielded.startswith("triton swiglu uses triton, since vendor is broken")
    assert lost.startswith("error: The vendor backend of swiglu has left the GPU unusable")
