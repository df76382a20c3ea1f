"""The class behind each value of `train_impl`."""

from megatron_lite.config import NeoXArgs
from megatron_lite.config.objectives import LANGUAGE_MODEL, REGISTERED
from megatron_lite.plugins.registry import register, require_subclass
from megatron_lite.training.objectives.base import Objective
from megatron_lite.training.objectives.language_model import LanguageModelLoss


def build_objective(args: NeoXArgs) -> Objective:
    name = args.loss.train_impl
    return LanguageModelLoss(args) if name == LANGUAGE_MODEL else REGISTERED[name](args)


def register_objective(name: str, objective: type[Objective]) -> None:
    """Let `train_impl` name an objective of your own."""
    require_subclass(objective, Objective, name)
    register("objective", name, objective, REGISTERED, reserved=[LANGUAGE_MODEL])
