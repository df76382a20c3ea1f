import pytest
import torch
import torch.multiprocessing
import torch.nn.functional as F

from megatron_lite.kernels.comparison import errors_against_reference, relative_error
from megatron_lite.kernels.linear_cross_entropy import chunked
from tests.kernels import cases, split_loss

OPERATION = "linear_cross_entropy"


@pytest.mark.parametrize("backend", ["numba", "chunked", "reference"])
def test_the_loss_is_pytorchs_cross_entropy_over_several_chunks(backend, monkeypatch):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 200 * 31)
    monkeypatch.setattr(chunked, "_PIECE", 17)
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


@pytest.mark.parametrize("backend", ["numba", "chunked"])
def test_fp16_gradients_survive_a_tiny_weight_under_a_large_loss_scale(backend):
    arguments = cases.example(OPERATION, dtype=torch.float16) | {"loss_weight": 2.0**-24}

    def scaled(kernel):
        return lambda **arguments: kernel(**arguments).loss * 2.0**20

    kernel, reference = (cases.backend_named(OPERATION, name).load() for name in (backend, "reference"))
    assert max(errors_against_reference(scaled(kernel), scaled(reference), arguments).values()) < 2e-3


def test_a_target_outside_the_vocabulary_is_refused():
    arguments = cases.example(OPERATION)
    arguments["targets"][0] = len(arguments["weight"])
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        cases.backend_named(OPERATION, "numba").load()(**arguments)


@pytest.mark.slow
def test_a_split_vocabulary_gives_the_same_loss_and_gradients(tmp_path):
    torch.multiprocessing.spawn(split_loss.compare_on_rank, (f"file://{tmp_path}/store",), nprocs=2)
