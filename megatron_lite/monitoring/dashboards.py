"""TensorBoard and Weights & Biases. Both are optional, and a failure of either never stops training."""

import netrc
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlparse

from megatron_lite.errors import UserError
from megatron_lite.extras import import_extra
from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.notices import notice

WANDB_PATIENCE_SECONDS = 30


class Dashboard(Protocol):
    def write(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, facts: RunFacts) -> None:
        writer = import_extra(
            "torch.utils.tensorboard", extra="tensorboard", needed_for="tensorboard_dir"
        ).SummaryWriter
        self._writer = writer(facts.args.logging.tensorboard_dir, purge_step=facts.step + 1 if facts.step else None)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, facts: RunFacts) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = self._wandb = import_extra("wandb", extra="wandb", needed_for="use_wandb")
        config = facts.args.logging
        host = config.wandb_host or os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai"

        def start(mode: str) -> Any:
            return wandb.init(
                id=facts.run_id,
                resume="allow" if mode == "online" else None,
                project=config.wandb_project,
                entity=config.wandb_team,
                group=config.wandb_group,
                name=config.wandb_run_name,
                dir=config.log_dir,
                config=facts.args.resolved() | {"config_files": facts.args.config_files},
                mode=mode,
                settings=wandb.Settings(base_url=host, silent=True, console="off", init_timeout=WANDB_PATIENCE_SECONDS),
            )

        mode, why_offline = os.environ.get("WANDB_MODE", "online"), None
        if mode != "online":
            why_offline = f"WANDB_MODE is {mode}"
        elif not _has_wandb_key(host):
            mode, why_offline = "offline", "no API key was found"
        try:
            self._run = start(mode)
        except wandb.Error:
            wandb.teardown()
            self._run, why_offline = start("offline"), f"{host} cannot be reached, or refuses the key"
        self._run.define_metric("eval/*", step_metric="eval/step")
        self._newest_step = facts.step
        if why_offline:
            notice(f"W&B is offline, since {why_offline}. To upload later: wandb sync {Path(self._run.dir).parent}")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        # Task results can arrive when the run is past their step, and W&B drops rows that go back in time.
        own_axis = {"eval/step": step} if any(name.startswith("eval/") for name in metrics) else {}
        self._newest_step = max(step, self._newest_step) if own_axis else step
        try:
            self._run.log(metrics | own_axis, step=self._newest_step)
        except Exception:
            self._tear_down()
            raise

    def close(self) -> None:
        try:
            self._run.finish()
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        """A preemption kills W&B's helper process too, and its exit hook would then print a traceback."""
        with suppress(Exception):
            self._wandb.teardown()


class Dashboards:
    """Those that the config asks for, for as long as they work."""

    def __init__(self, facts: RunFacts) -> None:
        self._open: dict[str, Dashboard] = {}
        if facts.args.logging.tensorboard_dir:
            self._attempt("TensorBoard", lambda name: self._open.update({name: TensorBoard(facts)}))
        if facts.args.logging.use_wandb:
            self._attempt("W&B", lambda name: self._open.update({name: WeightsAndBiases(facts)}))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for each in list(self._open):
            self._attempt(each, lambda name: self._open[name].write(step, metrics))

    def close(self) -> None:
        for each in list(self._open):
            self._attempt(each, lambda name: self._open.pop(name).close())

    def _attempt(self, name: str, action: Callable[[str], object]) -> None:
        try:
            action(name)
        except Exception as error:  # whatever it is, the run matters more
            self._open.pop(name, None)
            problem = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            notice(f"{name} is off from here on; metrics.jsonl still gets everything. {_without_keys(problem)}")


def _has_wandb_key(host: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urlparse(host).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _without_keys(text: str) -> str:
    return re.sub(r"wandb_v1_\w+|[0-9a-f]{40}", "***", text.replace(os.environ.get("WANDB_API_KEY") or "\0", "***"))
