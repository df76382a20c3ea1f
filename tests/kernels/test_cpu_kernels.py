"""What the CPU kernels promise besides right values on ordinary inputs."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels import OPERATIONS, KernelSelector
from megatron_lite.kernels.comparison import relative_error, results_and_gradients
from megatron_lite.kernels.simd.functions import exp2, sigmoid, softplus
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES
from tests.kernels import cases


def chosen(operation):
    return KernelSelector(torch.device("cpu"), torch.float32, documents=True).select(operation)


@ParallelKernel
def elementary(task, x, results):
    c = task * LANES
    results[0, c:], results[1, c:], results[2, c:] = exp2(x[c:]), sigmoid(x[c:]), softplus(x[c:])


@ParallelKernel
def round_to_16_bits(task, x, as_bf16, as_fp16):
    as_bf16[task * LANES :] = as_fp16[task * LANES :] = x[task * LANES :]


def test_elementary_functions_are_accurate_everywhere_and_keep_nans():
    x = torch.cat([torch.linspace(-30, 30, 1597), torch.tensor([-1e30, 1e30, torch.nan])])
    results = torch.empty(3, len(x))
    elementary(len(x) // LANES, x, results)
    expected = torch.stack([function(x.double()) for function in (torch.exp2, torch.sigmoid, F.softplus)])
    torch.testing.assert_close(results[:, :-3].double(), expected[:, :-3], rtol=2e-6, atol=0)
    torch.testing.assert_close(results[1:, -3:].double(), expected[1:, -3:], rtol=1e-6, atol=1e-18, equal_nan=True)


def test_stores_round_as_pytorch_does_and_stop_at_the_end_of_the_row():
    ties_and_limits = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65520.0, 3.4e38, 1e-7, -torch.inf, torch.nan]
    x = torch.cat([torch.tensor(ties_and_limits), torch.randn(29)])
    as_bf16, as_fp16 = torch.full((48,), 7.0).bfloat16(), torch.full((48,), 7.0).half()
    round_to_16_bits(3, x, as_bf16[:37], as_fp16[:37])
    for stored in (as_bf16, as_fp16):
        expected = torch.cat([x, torch.full((11,), 7.0)]).to(stored.dtype)
        torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("operation", ["causal_conv", "selective_scan", "rms_norm", "gated_norm", "attention", "ssd"])
def test_results_do_not_depend_on_the_number_of_threads(operation):
    arguments, before = cases.example(operation, length=140, example_channels=140), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(results_and_gradients(chosen(operation), arguments))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_output(operation, bad):
    arguments = cases.example(operation, length=8)
    next(iter(arguments.values())).data[0, 0] = bad
    assert not next(iter(results_and_gradients(chosen(operation), arguments).values())).isfinite().all()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_strides_are_taken(operation):
    def reversed_layout(value):
        axes = list(range(value.ndim))[::-1]
        return value.detach().permute(axes).contiguous().permute(axes).requires_grad_(value.requires_grad)

    arguments = cases.example(operation, length=20)
    arguments = {name: reversed_layout(each) if torch.is_tensor(each) else each for name, each in arguments.items()}
    backend = next(each.name for each in OPERATIONS[operation].backends if each.device in (None, "cpu"))
    assert max(cases.errors_of(operation, backend, arguments).values()) < 2e-5


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        *(("selective_scan", name) for name in ("delta", "A", "B", "C", "D", "z", "delta_bias", "documents")),
        *(("causal_conv", name) for name in ("weight", "bias", "documents")),
        ("rms_norm", "weight"),
        *(("gated_norm", name) for name in ("gate", "weight")),
        ("rotary", "sin"),
        *(("ssd", name) for name in ("dt", "B", "C", "D", "documents")),
        *(("attention", name) for name in ("k", "v", "documents")),
    ],
)
def test_a_wrong_shape_never_reaches_a_kernel(operation, name):
    arguments = cases.example(operation)
    with pytest.raises(ValueError, match=f"`{name}` must have shape"):
        chosen(operation)(**arguments | {name: arguments[name][:-1]})


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_compiles_to_one_graph(operation):
    arguments, kernel = cases.example(operation, length=20, window=4), chosen(operation)
    torch.compiler.reset()
    compiled = torch.compile(lambda **arguments: kernel(**arguments), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results_and_gradients(compiled, arguments), results_and_gradients(kernel, arguments))


@pytest.mark.parametrize("elements", [1, 8 * 70 * 32])
def test_attention_is_right_in_slices_of_heads_and_of_rows(elements, monkeypatch):
    monkeypatch.setattr("megatron_lite.kernels.attention.tiled.SLICE_ELEMENTS", elements)
    arguments = cases.example("attention", length=70, batch=3, alibi=True)
    assert max(cases.errors_of("attention", "numba", arguments).values()) < 2e-5


@pytest.mark.parametrize("backend", ["numba", "chunked"])
def test_ssd_keeps_the_gradient_of_a_fast_decay(backend):
    arguments = cases.example("ssd", length=200) | {"dt_bias": None}
    arguments["A"] = (arguments["dt"].detach().abs().neg() / 8 - 4).requires_grad_()
    assert max(cases.errors_of("ssd", backend, arguments).values()) < 1e-4


def test_attention_is_untouched_by_what_a_token_must_not_see():
    arguments = cases.example("attention", batch=1, length=100) | {"documents": (torch.arange(100) >= 30).int()[None]}
    before = chosen("attention")(**arguments)
    for name in "kv":
        arguments[name].data[:, :30] = arguments[name].data[:, 80:] = 1e25
    assert torch.equal(chosen("attention")(**arguments)[:, 30:80], before[:, 30:80])


def test_the_mixer_keeps_little_more_than_its_input():
    arguments, kept = cases.example("mamba_inner", documents=False, length=256, example_channels=256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        chosen("mamba_inner")(**arguments)
    assert sum(kept) < 1.5 * arguments["xz"].nbytes


def test_the_mixer_reduces_the_projection_and_its_gradient():
    arguments = cases.example("mamba_inner") | {"reduce": lambda projected: projected * 2}  # two ranks that are alike
    assert max(cases.errors_of("mamba_inner", "numba", arguments).values()) < 2e-5


def test_attention_dropout_thins_the_probabilities():
    torch.manual_seed(0)
    arguments = cases.example("attention", length=600, head_size=4, window=50)
    ones = arguments | {"v": torch.ones_like(arguments["v"]), "dropout": 0.5}
    output = chosen("attention")(**ones)
    assert abs(output.mean().item() - 1) < 0.03
    assert output.std() > 0.1
    nearly_none = chosen("attention")(**arguments | {"dropout": 1e-12})
    assert relative_error(nearly_none, OPERATIONS["attention"].reference(**arguments)) < 1e-5


SWIGLU = """
import torch
from megatron_lite.kernels.swiglu import numba_kernels, reference
x, y = torch.randn(3, 40), torch.empty(3, 20)
numba_kernels.forward(x, y)
torch.testing.assert_close(y, reference.swiglu(x))
"""


@pytest.mark.slow
def test_racing_ranks_share_one_cache_and_a_later_start_loads_it(tmp_path):
    def start():
        environment = os.environ | {"MEGATRON_LITE_CACHE": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        return subprocess.Popen([sys.executable, "-c", SWIGLU], env=environment, stdout=subprocess.PIPE, text=True)

    for rank in [start(), start()]:
        rank.communicate()
        assert rank.returncode == 0
    later = start()
    log = later.communicate()[0]
    assert later.returncode == 0
    assert f"data loaded from '{tmp_path}" in log
    assert "saved" not in log


def test_a_cache_that_cannot_be_written_is_reported_and_not_needed(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MEGATRON_LITE_CACHE", str(tmp_path / "file" / "cache"))

    @ParallelKernel
    def double(task, x):
        x[task] *= 2

    x = torch.ones(3)
    double(3, x)
    assert x.tolist() == [2, 2, 2]
    assert "Set MEGATRON_LITE_CACHE" in capsys.readouterr().err
