"""Our side of each call into a vendor's package: argument order, layouts and dtypes. No GPU is needed."""

import sys

import pytest
import torch

from megatron_lite.kernels.comparison import TOLERANCES
from tests.kernels import cases, vendors
from tests.kernels.fetch_vendor_sources import FOLDER

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="run `python tests/kernels/fetch_vendor_sources.py` first")

FLASH = ["causal", "documents", "bf16", "fp16-window", "continuing"]
CALLS = [
    ("causal_conv", "causal_conv1d", vendors.causal_conv1d, ["awkward", "usual", "small-bf16"]),
    ("selective_scan", "mamba_ssm", vendors.mamba_ssm, ["usual", "small-one-token"]),
    ("mamba_inner", "mamba_ssm", vendors.mamba_ssm, ["usual"]),
    ("ssd", "mamba_ssm", vendors.mamba_ssm, ["awkward", "one-token"]),
    ("attention", "flash_attn_2", vendors.flash_attn, [*FLASH, "everything", "bf16-alibi"]),
    ("attention", "flash_attn_4", vendors.flash_attn, FLASH),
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


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["rms_norm", "swiglu"])
def test_ligers_kernels_agree_through_our_call(interpreted, operation):
    assert max(interpreted(vendors.errors_of_liger, operation, "small-awkward").values()) < TOLERANCES[torch.float32]
