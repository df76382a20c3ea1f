"""A checkpoint from a model in memory."""

from pathlib import Path

from megatron_lite.data import Tokenizer
from megatron_lite.interop.output import new_folder, write_base_model
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.utils.errors import CheckpointError


def write_model(model: LanguageModel, out: Path, tokenizer: Tokenizer | None, prepend_bos: bool | None) -> None:
    """Each tensor keeps its dtype."""
    config, tensors = model.config.with_keys(reinitialize=()), model.state_dict()
    declared = LanguageModel(Build(config))
    shapes = {name: spec.sharding.shape for name, spec in declared.specs.items()}
    if not config.no_weight_tying and not tensors.pop("head.weight").equal(tensors[TIED_WEIGHT]):
        raise CheckpointError("the model's head is no longer its embedding. Build it with no_weight_tying: true")
    for name in sorted((shapes.keys() | tensors.keys()) - declared.plain_buffers().keys()):
        if (found := tuple(tensors[name].shape) if name in tensors else None) != shapes.get(name):
            raise CheckpointError(
                f"the model is not the one that its config describes, so it could not be loaded again: {name} has "
                f"the shape {found}, and in the config {shapes.get(name)}. Make the model that you want with "
                "build_model, and copy the weights into it"
            )
    if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
        raise CheckpointError(
            f"the tokenizer has {tokenizer.vocab_size:,} ids, and the model only {config.vocab_size:,}. Give its own"
        )
    with new_folder(out) as scratch:
        keys = config.model_dump(mode="json")
        write_base_model(scratch, out, config, keys, tensors.__getitem__, tokenizer, prepend_bos)
