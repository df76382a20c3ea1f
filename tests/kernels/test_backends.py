"""Every backend against the float64 reference: on the CPU, in Triton's interpreter, and on a GPU."""

from itertools import product

import pytest
import torch

from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.comparison import TOLERANCES, relative_error
from tests.kernels import cases

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
MARKS = {"cpu": [], "interpreter": [pytest.mark.slow, pytest.mark.wide], "cuda": ON_GPU}
TRITON_PLACES = [pytest.param(place, marks=MARKS[place]) for place in ("interpreter", "cuda")]
CHUNKED_SCANS = ("ssd", "trapezoidal_scan", "gated_delta_rule")


def places(backend):
    if backend.name == "triton":
        return ["interpreter", "cuda"]
    return [backend.device] if backend.device else ["cpu", "cuda"]


def every_case():
    for name, operation in OPERATIONS.items():
        for backend in operation.fast_backends:
            for place in places(backend):
                for case in cases.CASES[name]:
                    if place != "interpreter" or case.startswith("small"):
                        yield pytest.param(name, backend.name, place, case, marks=MARKS[place])


def our_kernels():
    ours = [("numba", "cpu"), ("triton", "interpreter"), ("triton", "cuda")]
    return [pytest.param(name, place, marks=MARKS[place]) for name, place in ours]


@pytest.fixture
def call(request, place):
    if place == "interpreter":
        return request.getfixturevalue("interpreted")
    return lambda function, *arguments: function(*arguments, device=place)


def assert_within(errors, tolerance):
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


@pytest.mark.parametrize(("operation", "backend", "place", "case"), list(every_case()))
def test_results_and_gradients_match_the_reference(call, operation, backend, place, case):
    request = cases.request_for(operation, case, "cuda" if place == "cuda" else "cpu")
    if place == "cuda" and (reason := cases.backend_named(operation, backend).refusal(request)):
        pytest.skip(reason)
    tolerance = TOLERANCES[request.dtype]
    if (operation, backend) == ("ssd", "mamba_ssm"):  # its products round fp32 to TF32
        tolerance = max(tolerance, TOLERANCES[torch.float16])
    assert_within(call(cases.errors_in_case, operation, backend, case), tolerance)


@pytest.mark.parametrize(("backend", "place"), our_kernels())
@pytest.mark.parametrize(("operation", "argument"), [("selective_scan", "z"), ("causal_conv", "x"), ("rotary", "x")])
def test_offsets_are_64_bit(call, operation, argument, backend, place):
    assert_within(call(cases.errors_with_far_rows, operation, backend, argument), TOLERANCES[torch.float16])


@pytest.mark.parametrize("place", TRITON_PLACES)
@pytest.mark.parametrize(
    ("operation", "argument"),
    [("ssd", "x"), ("ssd", "B"), ("ssd", "dt"), ("gated_delta_rule", "k")],
)
def test_the_chunked_scans_offsets_are_64_bit(call, operation, argument, place):
    assert_within(call(cases.errors_with_far_rows, operation, "triton", argument), TOLERANCES[torch.float16])


@pytest.mark.parametrize(
    ("operation", "case", "index", "place"),
    [
        pytest.param("ssd", "small-fp16-tiles", 1, "interpreter", marks=[pytest.mark.slow, pytest.mark.wide]),
        pytest.param("causal_conv", "small-tiles", 1, "interpreter", marks=MARKS["interpreter"]),
        pytest.param("ssd", "real", 1, "cuda", marks=ON_GPU),
        *(pytest.param(name, "awkward", 1, "cuda", marks=ON_GPU) for name in ("causal_conv", "gated_norm")),
    ],
)
def test_every_setting_that_timing_may_choose_is_right(call, operation, case, index, place):
    tolerance = TOLERANCES[cases.request_for(operation, case).dtype]
    assert_within(call(cases.errors_with_setting, operation, case, index), tolerance)


@pytest.mark.parametrize("backend", ["numba", "chunked"])
def test_the_gradient_of_a_fast_decay_is_not_lost_in_rounding(backend):
    arguments = cases.example("gated_delta_rule", length=200)
    arguments["log_decay"] = (arguments["log_decay"].detach() - 10).requires_grad_()
    assert_within(cases.errors_of("gated_delta_rule", backend, arguments), 1e-4)


@pytest.mark.parametrize("place", [pytest.param("cuda", marks=ON_GPU)])  # the interpreter has no bf16 matmul
def test_the_delta_rule_is_stable_over_a_run_of_one_key(call, place):
    assert call(cases.errors_over_a_run_of_one_key)["output"] < TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("place", TRITON_PLACES)
@pytest.mark.parametrize("operation", CHUNKED_SCANS)
def test_a_chunked_scan_continues_from_a_state(call, operation, place):
    assert relative_error(*call(cases.decoded_in_steps, operation, "triton")) < 1e-5


@pytest.mark.parametrize(("backend", "place"), our_kernels())
def test_the_scan_continues_from_a_state(call, backend, place):
    assert relative_error(*call(cases.decoded_in_steps, "selective_scan", backend)) < 1e-5


@pytest.mark.parametrize(
    ("operation", "backend"), [*product(CHUNKED_SCANS, ("chunked", "reference")), ("selective_scan", "reference")]
)
def test_plain_scans_continue_from_a_state(operation, backend):
    assert relative_error(*cases.decoded_in_steps(operation, backend)) < 1e-5


@pytest.mark.parametrize("operation", ["causal_conv", "selective_scan", "mamba_inner", *CHUNKED_SCANS, "attention"])
def test_the_reference_gives_a_packed_document_what_it_gets_alone(operation):
    arguments = cases.example(operation, batch=1, length=23, window=4, alibi=True)
    reference = OPERATIONS[operation].reference
    sequences = cases.sequences_of(arguments, 23)
    alone = [
        reference(**arguments | {name: arguments[name][:, tokens] for name in sequences} | {"documents": None})
        for tokens in (slice(0, 9), slice(9, 10), slice(10, 23))
    ]
    packed = reference(**arguments | {"documents": torch.tensor([[0] * 9 + [1] + [2] * 13])})
    assert relative_error(packed, torch.cat(alone, 1)) < 1e-6
