"""Logs a metric, and holds a run at a step for as long as the file `pause-SEED-STEP` exists."""

import os
import time
from pathlib import Path

from megatron_lite import Callback, register_callback


class Pause(Callback):
    def on_save(self, step, folder):
        """So that a checkpoint is complete before the next step."""

    def on_step(self, step, metrics):
        if (request := Path(f"pause-{self.config.run.seed}-{step}")).exists():
            Path("paused").write_text(str(os.getpid()))
            while request.exists():
                time.sleep(0.05)
        return {"train/twice": 2 * metrics["train/lm_loss"]}


register_callback("pause", Pause)
