"""Our side of each call into a vendor's package: argument order, layouts and dtypes. No GPU is needed."""

import sys

import pytest
import torch

from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.kernels.comparison import TOLERANCES, errors_against_reference
from tests.kernels import cases, vendors
from tests.kernels.fetch_vendor_sources import FOLDER

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="run `python tests/kernels/fetch_vendor_sources.py` first")

FLASH = ["causal", "documents", "bf16", "fp16-window", "continuing"]
CALLS = [
    ("causal_conv", "causal_conv1d", vendors.causal_conv1d, ["awkward", "usual", "small-bf16"]),
    ("selective_scan", "mamba_ssm", vendors.mamba_ssm, ["usual", "small-one-token"]),
    ("mamba_inner", "mamba_ssm", vendors.mamba_ssm, ["usual"]),
    ("ssd", "mamba_ssm", vendors.mamba_ssm, ["awkward", "one-token"]),
    ("attention", "flash_attn_2", vendors.flash_attn_2, [*FLASH, "everything", "bf16-alibi"]),
    ("attention", "flash_attn_4", vendors.flash_attn_4, FLASH),
    ("attention", "torch_varlen", vendors.torch_varlen, FLASH),
]


@pytest.fixture
def install(monkeypatch):
    def put_in_place(package):
        for name, module in package().items():
            monkeypatch.setitem(sys.modules, name, module)

    yield put_in_place
    for name in [name for name in sys.modules if name.startswith("megatron_lite.") and name.endswith(".vendor")]:
        del sys.modules[name]


@pytest.mark.parametrize(("operation", "backend", "package", "names"), CALLS, ids=[f"{a}-{b}" for a, b, *_ in CALLS])
def test_the_packages_own_reference_agrees_through_our_call(install, operation, backend, package, names):
    install(package)
    for case in names:
        errors = cases.errors_in_case(operation, backend, case)
        assert max(errors.values()) < TOLERANCES[cases.request_for(operation, case).dtype], (case, errors)


@pytest.mark.parametrize("operation", ["selective_scan", "mamba_inner"])
def test_mamba_ssm_gets_fp32_parameters_from_a_16_bit_model(install, operation):
    install(vendors.mamba_ssm)
    arguments = cases.example(operation, dtype=torch.bfloat16, documents=False, length=12)
    arguments |= {name: arguments[name].detach().bfloat16().requires_grad_() for name in ("A", "D", "delta_bias")}
    assert max(cases.errors_of(operation, "mamba_ssm", arguments).values()) < TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("backend", ["flash_attn_2", "torch_varlen"])
def test_dropout_reaches_both_passes_of_variable_length_attention(install, backend):
    install(getattr(vendors, backend))
    kernel, reference = cases.backend_named("attention", backend).load(), OPERATIONS["attention"].reference

    def halved(**arguments):  # given no mask, the package's reference drops nothing, and only scales
        return kernel(**arguments | {"dropout": 0.5}) / 2

    errors = errors_against_reference(halved, reference, cases.example("attention"))
    assert max(errors.values()) < TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    ("backend", "masked"), [("flash_attn_2", True), ("torch_varlen", True), ("flash_attn_4", False)]
)
def test_one_compiled_graph_serves_any_number_of_documents(install, backend, masked):
    install(getattr(vendors, backend))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(cases.backend_named("attention", backend).load(), fullgraph=True, backend="aot_eager")
    for length in (12, 5, 1):
        documents = (torch.arange(24).view(2, 12) // length).int()
        boundaries = (
            {"documents": documents, "packing": PackedSequences.of(documents)} if masked else {"documents": None}
        )
        arguments = cases.example("attention", length=12) | boundaries
        errors = errors_against_reference(compiled, OPERATIONS["attention"].reference, arguments)
        assert max(errors.values()) < TOLERANCES[torch.float32]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["rms_norm", "swiglu"])
def test_ligers_kernels_agree_through_our_call(interpreted, operation):
    assert max(interpreted(vendors.errors_of_liger, operation, "small-awkward").values()) < TOLERANCES[torch.float32]
