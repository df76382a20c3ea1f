"""What a run of DPO, KTO or a reward model does differently as it starts."""

import numpy as np

from megatron_lite.checkpoint import Start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.preference_checks import obstacle_to_packing
from megatron_lite.data import SampleStream
from megatron_lite.training.objectives import Objective
from megatron_lite.training.objectives.preference import PreferenceObjective
from megatron_lite.training.reference_origin import ReferenceOrigin
from megatron_lite.training.state import TrainState
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice


def with_packed_examples(args: NeoXArgs) -> NeoXArgs:
    """Turns `document_masking` on unless it is set, where that lets a micro-batch's sequences share a row."""
    can_pack = args.loss.examples is not None and obstacle_to_packing(args.model) is None
    return args.with_keys(document_masking=True) if can_pack and not args.is_set("document_masking") else args


def record_reference(args: NeoXArgs, objective: Objective, start: Start | None, state: TrainState) -> None:
    """Also where the objective needs none, since a resume may change the objective."""
    if not isinstance(objective, PreferenceObjective):
        return
    if start is None or start.weights_only:
        state.reference = ReferenceOrigin.of(args, start and start.checkpoint)
    if not objective.uses_reference:
        return
    if start is not None and state.reference is None:
        raise ConfigError(
            f"{start.checkpoint.path} is from a run of another objective, so it names no reference model for "
            f"{args.loss.train_impl}. To begin a new stage with its weights as the reference, set finetune: true and "
            "another `save`."
        )
    noise = [key for key, value in args.model.keys_without_dropout().items() if value == 0]
    noise += filter(None, dict.fromkeys(each.config.training_only for each in args.model.sublayers))
    if noise:
        notice(
            f"{', '.join(noise)} will act on the model in training, and never on the reference. So the rewards are "
            "noisy, and not 0 at the first step. Turn that off, or judge the run by its validation metrics"
        )


def describe_examples(args: NeoXArgs, objective: Objective, stream: SampleStream, state: TrainState) -> dict[str, str]:
    """Lines of the summary."""
    if not isinstance(objective, PreferenceObjective):
        return {}
    lengths = np.concatenate([source.lengths for source in stream.sources])
    is_read = np.concatenate([source.usable(stream.seq_length, args.data.allow_chopped) for source in stream.sources])
    cut = int((is_read & (lengths > stream.seq_length + 1)).sum())
    why_padded = obstacle_to_packing(args.model) or "document_masking is off"
    rows = "each micro-batch is one row, with no padding" if objective.packs else f"padded rows, since {why_padded}"
    kind = "pairs" if objective.per_example == 2 else "examples"
    return {
        "packing": f"{rows}; of {len(lengths):,} {kind}, {cut:,} cut and {int((~is_read).sum()):,} dropped",
        "objective": args.loss.train_impl + f", against {state.reference}" * objective.uses_reference,
    }
