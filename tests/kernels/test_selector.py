import sys
import sysconfig
from dataclasses import replace

import pytest
import torch

from megatron_lite.cli import main
from megatron_lite.kernels import OPERATIONS, KernelSelector
from megatron_lite.kernels.backend import Backend, Request, installed
from megatron_lite.kernels.toolchain import triton_problem
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.kernels.cases import backend_named

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def choice(operation, dtype=torch.float32, fused=True, forced=None):
    selector = KernelSelector(CPU, dtype, forced=forced)
    selector.select(operation, fused)
    return str(*selector.choices)


def put_first(monkeypatch, operation, *backends):
    known = OPERATIONS[operation]
    monkeypatch.setitem(OPERATIONS, operation, replace(known, fast_backends=(*backends, *known.fast_backends)))


def test_the_best_backend_that_can_do_the_job_is_chosen():
    assert choice("selective_scan") == "selective_scan: numba"
    assert choice("selective_scan", fused=False) == "selective_scan: reference"
    assert choice("selective_scan", fused=False, forced={"selective_scan": "numba"}) == "selective_scan: numba"
    assert choice("swiglu", torch.float64) == "swiglu: reference (not numba: computes in fp32, not float64)"


def test_a_numba_that_does_not_import_yields_with_its_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron_lite.kernels.simd.launch", None)
    assert choice("swiglu").startswith("swiglu: reference (not numba: loading it raised ModuleNotFoundError")


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ({"selective_scna": "numba"}, "Did you mean 'selective_scan'"),
        ({"selective_scan": "tritn"}, "Did you mean 'triton'"),
        ({"selective_scan": "triton"}, "runs only on cuda"),
    ],
)
def test_an_impossible_forced_choice_is_refused(forced, message):
    with pytest.raises(ConfigError, match=message):
        choice("selective_scan", forced=forced)


@pytest.mark.parametrize(
    ("operation", "backend", "job", "reason"),
    [
        ("selective_scan", "mamba_ssm", {"documents": True}, "document boundaries"),
        ("selective_scan", "mamba_ssm", {"needs": {"state_size": 512}}, "from 1 to 256, not 512"),
        ("mamba_inner", "mamba_ssm", {"needs": {"reduce": True}}, "tensor parallelism"),
        ("ssd", "mamba_ssm", {"compiled": True}, "torch.compile"),
        ("causal_conv", "causal_conv1d", {"compiled": True}, "torch.compile"),
        ("causal_conv", "causal_conv1d", {"needs": {"width": 5}}, "from 2 to 4, not 5"),
        ("attention", "flash_attn_2", {"dtype": torch.float32}, "only fp16 and bf16"),
        ("attention", "flash_attn_2", {"needs": {"head_size": 512}}, "not 512"),
        ("attention", "flash_attn_4", {"needs": {"alibi": True}}, "ALiBi"),
        ("attention", "flash_attn_4", {"needs": {"dropout": 0.1}}, "dropout"),
        ("attention", "flash_attn_4", {}, "Hopper"),
    ],
)
def test_vendors_refuse_what_they_cannot_do(operation, backend, job, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    request = replace(Request(torch.device("cuda"), torch.bfloat16), **job)
    assert any(reason in (limit(request) or "") for limit in backend_named(operation, backend).limits)


def test_a_module_is_looked_for_without_importing_its_package(tmp_path, monkeypatch):
    (tmp_path / "explosive").mkdir()
    (tmp_path / "explosive" / "__init__.py").write_text("raise OSError")
    (tmp_path / "explosive" / "inner.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    verdicts = [installed(name, "it")(None) for name in ("explosive", "explosive.inner", "explosive.other", "absent.a")]
    assert verdicts == [None, None, "it is not installed", "it is not installed"]


@pytest.fixture
def gpu_machine(monkeypatch, tmp_path):
    """As far as Triton looks before it builds its launcher, with an empty cache. Then the real build runs."""
    driver = pytest.importorskip("triton").runtime.driver
    for name in ("_default", "_active"):
        monkeypatch.setattr(driver, name, None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    for package in ("mamba_ssm", "causal_conv1d", "liger_kernel"):
        monkeypatch.setitem(sys.modules, package, None)
    triton_problem.cache_clear()
    yield
    triton_problem.cache_clear()


def without_a_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    return "needs a C compiler: install gcc"


def with_a_wrong_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr("triton.runtime.build._find_compiler", lambda language: "no-such-cc", raising=False)  # cached
    return "CC names no-such-cc"


def without_python_headers(monkeypatch):
    paths = sysconfig.get_paths() | {"include": "/no/headers"}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *arguments, **named: paths)
    return r"needs Python.h, which is not in /no/headers: install python3\.\d+-dev"


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    return "pip install triton"


@pytest.mark.parametrize("spoil", [without_a_compiler, with_a_wrong_compiler, without_python_headers, without_triton])
def test_a_gpu_run_is_refused_with_the_remedy_if_triton_cannot_launch_its_scan(gpu_machine, monkeypatch, spoil):
    remedy = spoil(monkeypatch)
    for operation in ("selective_scan", "mamba_inner"):
        with pytest.raises(ConfigError, match=f"(?s){remedy}.*--set kernel_backends.{operation}=reference"):
            KernelSelector(GPU, torch.bfloat16).select(operation)
    with pytest.raises(ConfigError, match=f"`compile` generates Triton kernels.*{remedy}"):
        KernelSelector(GPU, torch.bfloat16, compiled=True)


def test_without_triton_a_gpu_runs_the_scan_that_was_asked_for_and_tells_of_other_fallbacks(gpu_machine, monkeypatch):
    without_triton(monkeypatch)
    KernelSelector(GPU, torch.bfloat16).select("selective_scan", fused=False)
    assert notices_so_far() == []
    selector = KernelSelector(GPU, torch.bfloat16, forced={"selective_scan": "reference"})
    for operation in ("selective_scan", "mamba_inner", "causal_conv", "swiglu"):
        assert selector.select(operation) is OPERATIONS[operation].reference
    [notice] = notices_so_far()
    assert "pip install triton" in notice


def test_doctor_passes_a_sound_install(capsys):
    assert main(["doctor", "--device", "cpu", "--document-masking"]) == 0
    lines = capsys.readouterr().out.splitlines()
    used = [line for line in lines if line.startswith("  * ")]
    assert len(used) == len(OPERATIONS)
    assert all("ok, relative error" in line and "reference" not in line for line in used)
    assert any(line.split() == ["torch", torch.__version__] for line in lines)


def test_doctor_names_backends_that_raise_or_are_wrong(monkeypatch, capsys):
    def raises(x):
        raise RuntimeError("no kernel image is available\nfor this device")

    def wrong_gradient(x):
        y = OPERATIONS["swiglu"].reference(x)
        return 2 * y - y.detach()

    put_first(monkeypatch, "swiglu", Backend("raises", lambda: raises), Backend("wrong", lambda: wrong_gradient))
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "raised RuntimeError: no kernel image is available\n" in report
    assert "wrong gradient of x" in report
    assert "Broken: swiglu/raises, swiglu/wrong." in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_doctor_explains_a_missing_gpu(capsys):
    assert main(["doctor", "--device", "cuda"]) == 2
    assert "finds no GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_backend_that_gives_wrong_values_yields(monkeypatch):
    put_first(monkeypatch, "swiglu", Backend("wrong", lambda: lambda x: x.chunk(2, -1)[0]))
    selector = KernelSelector(torch.device("cuda"), torch.float16)
    selector.select("swiglu")
    assert "not wrong: its self-test gave a wrong" in str(*selector.choices)
