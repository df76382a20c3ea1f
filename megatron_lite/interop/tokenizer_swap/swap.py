"""Write a checkpoint's model again, with a new tokenizer and new rows in its embedding and head."""

from collections import Counter
from pathlib import Path

import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.config.layers.shared import round_up
from megatron_lite.data import Tokenizer
from megatron_lite.interop.output import new_folder, write_base_model
from megatron_lite.interop.tokenizer_swap.methods import METHODS
from megatron_lite.interop.tokenizer_swap.options import SwapOptions
from megatron_lite.interop.tokenizer_swap.rows import NewEmbeddings
from megatron_lite.interop.tokenizer_swap.vocabulary import Vocabulary
from megatron_lite.model.adaptation import EMBEDDINGS
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice


def swap_tokenizer(checkpoint: Checkpoint, out: Path, tokenizer: Tokenizer, options: SwapOptions) -> Counter[str]:
    """Returns how many tokens' rows were copied, combined and sampled."""
    config, stored = stored_model(checkpoint, for_training=True)
    if (old_tokenizer := checkpoint.load_tokenizer()) is None:
        raise CheckpointError(f"{checkpoint.path} holds no tokenizer. Import the model again with --tokenizer")
    old, new = ({**each.settings.carried, **each.settings.generation} for each in (old_tokenizer, tokenizer))
    if lost := [key for key in old if key not in new and not key.endswith("_token_id") and key != "padding_side"]:
        notice(
            f"the old tokenizer's {', '.join(lost)} stay behind. To carry them, name a folder that has the new "
            "tokenizer with a chat_template.jinja and a generation_config.json"
        )
    row_count = config.vocab_size
    if tokenizer.vocab_size != old_tokenizer.vocab_size:
        row_count = round_up(tokenizer.vocab_size, config.make_vocab_size_divisible_by)
    names = EMBEDDINGS if config.no_weight_tying else EMBEDDINGS[:1]

    with new_folder(out) as scratch:
        old_values = torch.cat([stored(name) for name in names], dim=1)
        dtype, old_values = old_values.dtype, old_values.float()
        rows = NewEmbeddings(
            Vocabulary.of(old_tokenizer), Vocabulary.of(tokenizer), old_values, row_count, options.seed
        )
        METHODS[options.method](rows, options)
        rows.sample_like(rows.unset, rows.old.tokens, options.deviation_factor)
        made = dict(zip(names, rows.values.chunk(len(names), dim=1), strict=True))

        def weights(name: str) -> torch.Tensor:
            return made[name].to(dtype).contiguous() if name in made else stored(name)

        config = config.with_keys(padded_vocab_size=row_count, reinitialize=())
        keys = config.model_dump(mode="json", exclude={"reinitialize"})
        write_base_model(
            scratch, out, config, keys, weights, tokenizer, _prepend_bos(checkpoint, old_tokenizer, tokenizer)
        )
    return rows.counts


def _prepend_bos(checkpoint: Checkpoint, old: Tokenizer, new: Tokenizer) -> bool | None:
    """The model expects a text to begin as it did in training, whatever the new tokenizer's default is."""
    wanted = old.begins_with_bos(checkpoint.config.get("prepend_bos"))
    if wanted == new.adds_bos:
        return None
    if new.bos_id is None:
        notice("the model's texts began with BOS, and the new tokenizer has none")
        return None
    habit, value = ("with", "true") if wanted else ("without", "false")
    notice(f"the model's texts began {habit} BOS. To keep that in training, set prepend_bos: {value}")
    return wanted
