import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.kernels.comparison import errors_against_reference, relative_error
from megatron_lite.kernels.linear_cross_entropy import chunked
from tests.kernels import cases
from tests.support import on_ranks

OPERATION = "linear_cross_entropy"


@pytest.mark.parametrize("backend", ["numba", "chunked", "reference"])
def test_the_loss_is_pytorchs_cross_entropy_over_several_chunks(backend, monkeypatch):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 200 * 31)
    arguments = cases.example(OPERATION) | {"z_loss": 0.0}
    inputs = hidden, weight = arguments["hidden"], arguments["weight"]
    hidden.data *= 20  # logits in the hundreds, which overflow exp unless they are shifted
    expected = F.cross_entropy(hidden @ weight.T, arguments["targets"], ignore_index=-1, reduction="none")
    result = cases.backend_named(OPERATION, backend).load()(**arguments)
    assert relative_error(result.token_losses, expected) < 1e-6
    gradients = zip(
        torch.autograd.grad(result.loss * 4, inputs), torch.autograd.grad(expected.sum(), inputs), strict=True
    )
    assert max(relative_error(*pair) for pair in gradients) < 1e-5


def test_masked_targets_cost_no_matmul_and_no_wait_for_the_device():
    arguments = cases.example(OPERATION)
    hidden, weight, count = arguments["hidden"], arguments["weight"], int((arguments["targets"] >= 0).sum())
    kernel, reference = (cases.backend_named(OPERATION, name).load() for name in ("chunked", "reference"))
    for most in (count, count + 3):
        errors = errors_against_reference(kernel, reference, arguments | {"most_targets": most})
        assert max(errors.values()) < 1e-5
    with pytest.raises(RuntimeError, match="more targets are unmasked"):
        kernel(**arguments, most_targets=count - 1)

    # The meta device has no values, so reading one would raise.
    on_meta = [each.detach().to("meta") for each in (hidden, weight, arguments["targets"])]
    in_place = {torch.ops.aten.addmm_: lambda out, left, right, **_: left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        kernel(*on_meta, loss_weight=1.0, most_targets=count)
    assert count < len(hidden) and counter.get_total_flops() == count * weight.numel()


@pytest.mark.parametrize("backend", ["numba", "chunked"])
def test_fp16_gradients_survive_a_tiny_weight_under_a_large_loss_scale(backend):
    arguments = cases.example(OPERATION, dtype=torch.float16) | {"loss_weight": 2.0**-24}

    def scaled(kernel):
        return lambda **arguments: kernel(**arguments).loss * 2.0**20

    kernel, reference = (cases.backend_named(OPERATION, name).load() for name in (backend, "reference"))
    assert max(errors_against_reference(scaled(kernel), scaled(reference), arguments).values()) < 2e-3


ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PLACES = [("numba", "cpu"), ("chunked", "cpu")]
PLACES += [pytest.param(name, "cuda", marks=ON_GPU) for name in ("triton", "chunked")]


def gradients(backend, hidden, weight, targets, **options):
    inputs = [each.detach().requires_grad_() for each in (hidden, weight)]
    loss = cases.backend_named(OPERATION, backend).load()(*inputs, targets, **options).loss
    return torch.autograd.grad(loss / 3, inputs)  # as DeepSpeed divides by the micro-batches of a step


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_fp16_gradients_keep_probabilities_too_small_for_fp16(backend, device, monkeypatch):
    tokens, vocabulary, common = 130, 32_001, 8
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, device, 64 * vocabulary)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(tokens, 16, generator=generator), torch.randn(vocabulary, 16, generator=generator) / 8
    # The first channel gives all but the common tokens a probability near 1e-8, and only they send it a gradient.
    hidden[:, 0], weight[:common, 0], weight[common:, 0] = 4, 0, -4
    hidden, weight, targets = hidden.half(), weight.half(), torch.arange(tokens) % common
    options = {"loss_weight": 2.0**16 / tokens}

    actual = gradients(backend, hidden.to(device), weight.to(device), targets.to(device), **options)
    expected = gradients("reference", hidden.double(), weight.double(), targets, **options)
    assert relative_error(actual[0][:, 0], expected[0][:, 0]) < 5e-3
    assert relative_error(actual[1][common:, 0], expected[1][common:, 0]) < 5e-3
    assert max(map(relative_error, actual, expected)) < 5e-3


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_fp16_gradients_do_not_overflow_for_confident_mistakes(backend, device, z_loss):
    hidden, weight = torch.full((4096, 8), 2.0), torch.tensor([[8.0] * 8, [-8.0] * 8])  # logits of 128 and -128
    targets, options = torch.ones(4096, dtype=torch.long), {"loss_weight": 1 / 4096, "z_loss": z_loss}
    actual = gradients(backend, hidden.half().to(device), weight.half().to(device), targets.to(device), **options)
    expected = gradients("reference", hidden.double(), weight.double(), targets, **options)
    assert max(map(relative_error, actual, expected)) < 2e-3


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_bf16_gradients_add_up_over_chunks(backend, device, monkeypatch):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, device, 64 * 208)
    errors = cases.errors_of(OPERATION, backend, cases.example(OPERATION, device, torch.bfloat16))
    assert max(errors.values()) < 1e-2


def test_a_target_outside_the_vocabulary_is_refused():
    arguments = cases.example(OPERATION)
    arguments["targets"][0] = len(arguments["weight"])
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        cases.backend_named(OPERATION, "numba").load()(**arguments)


@pytest.mark.slow
def test_a_split_vocabulary_gives_the_same_loss_and_gradients():
    on_ranks(2, "tests.kernels.split_loss:compare_on_rank")
