import json
import math
import re

import pytest

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.plugins.registry import unregister_after
from megatron_lite.utils.notices import notices_so_far
from tests.support import ROOT, command, run_record, series, train_here, write_config

GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
RECORDER = """
import json, pathlib, torch, torch.distributed as dist, megatron_lite as ml

class Keys(ml.ConfigSection):
    recorder_file: str
    recorder_webhook: str | None = None

class Recorder(ml.Callback):
    def on_start(self, step):
        self.calls = [["start", step]]

    def on_step(self, step, metrics):
        self.calls.append(["step", step, metrics["train/lm_loss"]])
        dist.all_reduce(ranks := torch.ones(()))
        return {"mine/ranks": ranks}

    def on_evaluation(self, step, metrics):
        self.calls.append([next(iter(metrics)), step])
        return {"mine/evaluated": step}

    def on_save(self, step, folder):
        self.calls.append(["save", step, (folder / "manifest.json").exists()])

    def on_end(self, step, stopped_by):
        file = pathlib.Path(f"{self.config.section(Keys).recorder_file}{self.rank}")
        file.write_text(json.dumps([*self.calls, ["end", step, stopped_by]]))

ml.register_config(Keys)
ml.register_callback("recorder", Recorder)
"""


@pytest.fixture
def guide(tmp_path):
    parts = [each for each in GUIDE if "DecayKeys" in each or "Perplexity" in each]
    (tmp_path / "guide.py").write_text("\n".join(["import megatron_lite as ml", *parts]))
    ml.load_plugin(tmp_path / "guide.py")


def test_the_guides_schedule_follows_its_key_through_a_resume(guide, tmp_path):
    keys = {"lr_decay_style": "Polynomial", "decay_power": 3, "warmup_iters": 2, "min_lr": 1e-3, "train_iters": 6}
    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved"}
    train_here(tmp_path, **keys, exit_interval=3)
    with pytest.raises(ml.UserError, match=r"schedule differs.*decay_power.*override_lr_scheduler"):
        train_here(tmp_path, **keys | {"decay_power": 1})
    logs = train_here(tmp_path, **keys | {"decay_power": 1}, use_checkpoint_lr_scheduler=True)
    expected = [5e-3, 1e-2, *(1e-3 + 9e-3 * (left / 4) ** 3 for left in (3, 2, 1, 0))]
    assert series(logs, "train/learning_rate") == pytest.approx(expected)
    assert series(logs, "train/perplexity") == pytest.approx([math.exp(loss) for loss in series(logs)])
    with pytest.raises(ml.UserError, match=r"decay_power \(--set decay_power\): should be a valid number"):
        ml.load_config("demo", {"decay_power": "steep"})
    assert ml.load_config("demo", {"decay_power": 1}).inert_keys()["decay_power"] == "lr_decay_style is not polynomial"
    assert "decay_power" not in ml.load_config(tmp_path / "run.yml").inert_keys()
    assert str(tmp_path / "guide.py") in run_record(logs)["summary"]["plugins"]

    unregister_after(0)
    keys |= {"lr_decay_style": "cosine", "decay_power": None, "train_iters": 7}
    with pytest.raises(ml.UserError, match=r"needs the schedule 'polynomial': add --plugin .*guide.py"):
        train_here(tmp_path, **keys, use_checkpoint_lr_scheduler=True)
    train_here(tmp_path, **keys, override_lr_scheduler=True)
    assert any("goes on without the callback 'perplexity': add --plugin" in each for each in notices_so_far())


def test_a_bad_rate_or_a_metric_of_ours_is_refused(tmp_path):
    class Overwriting(ml.Callback):
        def on_step(self, step, metrics):
            return {"train/lm_loss": 0}

    ml.register_schedule("forgetful", lambda point, keys: None)
    with pytest.raises(ml.UserError, match="'forgetful' must return a float"):
        train_here(tmp_path, lr_decay_style="forgetful", warmup=0)
    ml.register_callback("overwriting", Overwriting)
    with pytest.raises(ml.UserError, match="'overwriting' returns train/lm_loss, which is logged already"):
        train_here(tmp_path, "other")


@pytest.mark.slow
def test_every_rank_tells_a_callback_of_the_whole_run(tmp_path):
    (tmp_path / "recorder.py").write_text(RECORDER)
    keys = {"train_iters": 2, "eval_iters": 1, "save": tmp_path / "saved", "background_save": True}
    keys |= {"recorder_file": tmp_path / "calls", "recorder_webhook": "a-private-address", "pipe_parallel_size": 2}
    command("train", write_config(tmp_path, **keys), "--nproc", 2, "--plugin", "recorder", cwd=tmp_path)
    first, second = series(tmp_path / "run")
    expected = [["start", 0], ["step", 1, first], ["step", 2, second], ["save", 2, True]]
    expected += [["validation/lm_loss", 2], ["test/lm_loss", 2], ["end", 2, None]]
    assert [json.loads((tmp_path / f"calls{rank}").read_text()) for rank in range(2)] == [expected] * 2
    assert series(tmp_path / "run", "mine/ranks") == series(tmp_path / "run", "mine/evaluated") == [2, 2]
    assert Checkpoint.open(tmp_path / "saved").config["recorder_file"] == str(tmp_path / "calls")
    stored = [*(tmp_path / "saved").rglob("*.*"), *(tmp_path / "run").rglob("*.*")]
    assert not any(b"a-private-address" in each.read_bytes() for each in stored if each.is_file())

    ml.load_plugin(tmp_path / "recorder.py")
    with pytest.raises(ml.UserError, match="recorder needs recorder_file"):
        ml.load_config("demo").check_trainable(1)
