"""Which setting a launch gets. The clock is ours to set here; on a GPU it is the real one."""

import pytest
import torch
import torch.distributed as dist

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.kernels import tuning
from megatron_lite.kernels.comparison import results_and_gradients
from tests.kernels import cases
from tests.support import on_ranks, train_here

SETTINGS = [{"num_warps": warps} for warps in (2, 4, 8)]


@pytest.fixture(autouse=True)
def _a_new_machine(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(tuning, "_chosen", {})


def choose(times, outcomes=None, settings=SETTINGS):
    """The warps chosen when each count takes `times` and gives `outcomes`, which by default are all alike."""
    import triton.testing

    launched = []

    def run(setting):
        launched.append(setting["num_warps"])
        if isinstance(outcome := (outcomes or {}).get(launched[-1], 1.0), Exception):
            raise outcome
        return [torch.tensor([[outcome, torch.inf]])]  # as in an fp16 step that overflows

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.testing, "do_bench", lambda launch, **_: launch() and times[launched[-1]])
        return tuning.fastest("card: kernel", settings, run)["num_warps"]


def test_the_fastest_is_chosen_once_and_found_again_on_disk(tmp_path):
    assert choose({2: 3, 4: 1, 8: 2}) == 4
    assert choose({}) == 4
    tuning._chosen.clear()
    assert choose({}) == 4

    tuning._chosen.clear()
    next((tmp_path / "cache" / "tuning").iterdir()).write_text('{"num_wa')
    assert choose({2: 3, 4: 2, 8: 1}) == 8
    assert choose({2: 2, 4: 1}, settings=SETTINGS[:2]) == 4  # a later release offers others


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_setting_that_gives_other_values_or_does_not_fit_is_passed_over(wrong):
    from triton.runtime.errors import OutOfResources

    assert choose({2: 3, 4: 2, 8: 1}, {4: wrong, 8: OutOfResources(2, 1, "shared memory")}) == 2


def test_a_cache_that_cannot_be_written_is_reported(tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert choose({2: 3, 4: 1, 8: 2}) == 4
    assert "Set MEGATRON_LITE_CACHE" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_settings_on_a_machine_that_would_choose_others(tmp_path):
    keys = {"save": tmp_path / "save", "load": tmp_path / "save", "train_iters": 2, "exit_interval": 1}
    tuning.adopt({"card: kernel": SETTINGS[1]})
    train_here(tmp_path, **keys)
    tuning._chosen.clear()
    assert choose({2: 3, 4: 2, 8: 1}) == 8
    train_here(tmp_path, **keys)
    assert choose({}) == 4
    assert Checkpoint.open(tmp_path / "save").state["kernel_settings"] == {"card: kernel": SETTINGS[1]}


def choose_on_each_rank(folder):
    from pathlib import Path

    tuning.cache_folder = lambda: Path(folder, str(dist.get_rank()))
    if dist.get_rank() == 1:  # alone, as a pipeline stage may be
        assert choose({2: 3, 4: 2, 8: 1}) == 8
    dist.barrier()
    assert choose({2: 1, 4: 2, 8: 3}) == 8


@pytest.mark.slow
@pytest.mark.wide
def test_ranks_take_the_first_ones_choice(tmp_path):
    on_ranks(2, "tests.kernels.test_tuning:choose_on_each_rank", tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_large_launch_is_timed_and_then_repeats_bit_for_bit():
    needs = {"batch": 4, "length": 2048, "head_size": 64, "state_size": 128, "chunk_size": 64}
    arguments, kernel = cases.example("ssd", "cuda", torch.float16, **needs), cases.backend_named("ssd", "triton")
    first = results_and_gradients(kernel.load(), arguments)
    assert len(tuning.choices()) == 5
    torch.testing.assert_close(results_and_gradients(kernel.load(), arguments), first, rtol=0, atol=0)
