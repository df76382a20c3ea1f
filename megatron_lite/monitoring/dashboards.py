"""TensorBoard and Weights & Biases. Both are optional, and a failure of either never stops training."""

import netrc
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlparse

from megatron_lite.config.stored import storable_config, storable_texts
from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.metrics_file import is_training_step
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.notices import notice

WANDB_PATIENCE_SECONDS = 30


class Dashboard(Protocol):
    def write(self, step: int, metrics: dict[str, float]) -> None: ...

    def rewind(self, step: int) -> None:
        """The steps after `step` will be written again."""

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, facts: RunFacts) -> None:
        tensorboard = import_extra("torch.utils.tensorboard", extra="tensorboard", needed_for="tensorboard_dir")
        self._writer = tensorboard.SummaryWriter(_board_folder(facts))
        self.rewind(facts.step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def rewind(self, step: int) -> None:
        """TensorBoard hides all that was logged from the step of a session's start on."""
        events = import_extra("tensorboard.compat.proto.event_pb2", extra="tensorboard", needed_for="tensorboard_dir")
        start = events.Event(session_log=events.SessionLog(status=events.SessionLog.START))
        self._writer.file_writer.add_event(start, step + 1)

    def close(self) -> None:
        self._writer.close()


def _board_folder(facts: RunFacts) -> str:
    """To TensorBoard a folder is one run. So in another run's `tensorboard_dir`, this one gets a subfolder."""
    asked = facts.args.logging.tensorboard_dir or ""
    subfolder = os.path.join(asked, facts.run_id)
    if "://" in asked:  # its owner cannot be looked up here
        return subfolder if facts.parent and not facts.parent.finetune else asked
    owner = Path(asked, ".run_id")
    owner.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.isdir(subfolder) and not (facts.is_new and any(owner.parent.glob("*tfevents*"))):
        with suppress(FileExistsError), owner.open("x") as file:
            file.write(facts.run_id)
    if owner.exists() and owner.read_text() == facts.run_id:
        return asked
    notice(f"{asked} holds another run's TensorBoard events, so this run's go to {subfolder}")
    return subfolder


class WeightsAndBiases:
    """W&B drops a row whose number is lower than the last. So the charts' axis is a `step` in each row, and the rows'
    own numbers, which equal it at first, run ahead by the steps that the run has taken twice."""

    def __init__(self, facts: RunFacts, abandoned_steps: int = 0) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = self._wandb = import_extra("wandb", extra="wandb", needed_for="use_wandb")
        args, config = facts.args, facts.args.logging
        login = wandb.setup().settings
        host = config.wandb_host or login.base_url
        settings = {"base_url": host} if config.wandb_host else {}
        # The metadata holds the command line and SLURM's variables, among them all that --export was given.
        settings |= {"x_disable_meta": True, "silent": True, "console": "off", "init_timeout": WANDB_PATIENCE_SECONDS}

        def start(mode: str) -> Any:
            return wandb.init(
                id=facts.run_id,
                resume="allow" if mode == "online" else None,
                project=config.wandb_project,
                entity=config.wandb_team,
                group=config.wandb_group,
                name=config.wandb_run_name,
                dir=config.log_dir,
                config=storable_config(args.resolved()) | {"config_files": storable_texts(args.config_files)},
                mode=mode,
                settings=wandb.Settings(**settings),
            )

        mode, why_offline = login.mode, None
        if mode != "online":
            why_offline = f"WANDB_MODE is {mode}" if "WANDB_MODE" in os.environ else f"its settings say {mode}"
        elif not (login.api_key or _has_wandb_key(host)):
            mode, why_offline = "offline", "no API key was found"
        try:
            self._run = start(mode)
        except wandb.Error:
            wandb.teardown()
            self._run, why_offline = start("offline"), f"{host} cannot be reached, or refuses the key"
        self._ahead = abandoned_steps
        self._row = max(self._run.step, facts.step + abandoned_steps)  # the server may know of more than log_dir does
        self._axes_in_row: dict[str, int] = {}
        self._groups: set[str] = set()
        if why_offline:
            command = shlex.join(["wandb", "sync", str(Path(self._run.dir).parent)])
            notice(f"W&B is offline, since {why_offline}. To upload later: {command}")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        groups = sorted({name.partition("/")[0] for name in metrics})
        # An evaluation has an axis of its own, since it can come when the run is past its step.
        axes = {group: "step" if is_training_step(metrics) else f"{group}/step" for group in groups}
        steps = dict.fromkeys(axes.values(), step)
        row = max(self._row, step + self._ahead)
        if row == self._row and steps.keys() & self._axes_in_row.keys():
            row += 1
        self._row, self._axes_in_row = row, (self._axes_in_row if row == self._row else {}) | steps
        if "step" in steps:
            self._ahead = row - step
        try:
            for group in axes.keys() - self._groups:
                self._run.define_metric(f"{group}/*", step_metric=axes[group])
                self._groups.add(group)
            self._run.log(metrics | steps, step=row)
        except Exception:
            self._tear_down()
            raise

    def rewind(self, step: int) -> None:
        """W&B keeps the abandoned rows, and draws both attempts."""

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

    def __init__(self, facts: RunFacts, abandoned_steps: int = 0) -> None:
        self._open: dict[str, Dashboard] = {}
        if facts.args.logging.tensorboard_dir:
            self._attempt("TensorBoard", lambda name: self._open.update({name: TensorBoard(facts)}))
        if facts.args.logging.use_wandb:
            self._attempt("W&B", lambda name: self._open.update({name: WeightsAndBiases(facts, abandoned_steps)}))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for each in list(self._open):
            self._attempt(each, lambda name: self._open[name].write(step, metrics))

    def rewind(self, step: int) -> None:
        for each in list(self._open):
            self._attempt(each, lambda name: self._open[name].rewind(step))

    def close(self) -> None:
        for each in list(self._open):
            self._attempt(each, lambda name: self._open.pop(name).close())

    def _attempt(self, name: str, action: Callable[[str], object]) -> None:
        try:
            action(name)
        except Exception as error:  # whatever it is, the run matters more
            self._open.pop(name, None)
            problem = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            notice(f"{name} is off from here on; metrics.jsonl still gets everything. {problem}")


def _has_wandb_key(host: str) -> bool:
    if os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urlparse(host).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
