"""The class behind each value of `train_impl`."""

from megatron_lite.config import NeoXArgs
from megatron_lite.config.objectives import BUILT_IN, LANGUAGE_MODEL, REGISTERED
from megatron_lite.plugins.registry import register, require_subclass
from megatron_lite.training.objectives.base import Objective
from megatron_lite.training.objectives.dpo import DPO
from megatron_lite.training.objectives.kto import KTO
from megatron_lite.training.objectives.language_model import LanguageModelLoss
from megatron_lite.training.objectives.reward_model import RewardModel

_CLASSES: dict[str, type[Objective]] = {LANGUAGE_MODEL: LanguageModelLoss, "dpo": DPO, "kto": KTO, "rm": RewardModel}


def build_objective(args: NeoXArgs) -> Objective:
    return (_CLASSES | REGISTERED)[args.loss.train_impl](args)


def register_objective(name: str, objective: type[Objective]) -> None:
    """Let `train_impl` name an objective of your own."""
    require_subclass(objective, Objective, name)
    register("objective", name, objective, REGISTERED, reserved=BUILT_IN)
