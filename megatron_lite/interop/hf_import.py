"""From a transformers model to a checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.checkpoint.model import stored_model
from megatron_lite.interop.comparison import compare_logits
from megatron_lite.interop.hf_config import read_config
from megatron_lite.interop.hf_folder import TensorFiles, download, is_hub_name
from megatron_lite.interop.hf_tokenizer_check import compare_tokenizers
from megatron_lite.interop.hf_tokenizer_import import import_tokenizer
from megatron_lite.interop.names import WeightMapping, check_all_placed, weight_mappings
from megatron_lite.interop.output import check_tokenizer, new_folder, write_base_model
from megatron_lite.utils.errors import CheckpointError, ConfigError

_BUFFERS = (".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq")  # which older releases saved
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight")


def import_model(
    source: str,
    out: Path,
    tokenizer_name: str | None = None,
    revision: str | None = None,
    check: bool = True,
) -> None:
    on_hub = is_hub_name(source)
    if revision and not on_hub:
        raise ConfigError(f"--revision is for a model on the hub, and {source} is a folder. Leave it out")
    with new_folder(out) as scratch:
        folder = download(source, revision, weights=False) if on_hub else Path(source)
        architecture, keys, config, their_config = read_config(folder / "config.json")
        tokenizer, theirs = import_tokenizer(folder, config.vocab_size, tokenizer_name)
        check_tokenizer(tokenizer, config, source)

        files = TensorFiles(download(source, revision, weights=True) if on_hub else folder)
        table = {mapping.ours: mapping for mapping in weight_mappings(architecture.tensors, config)}
        _settle_head(files, table)
        stored = [name for name in files.places if not name.endswith(_BUFFERS)]
        check_all_placed(table.values(), stored, source)

        checkpoint = write_base_model(
            scratch, out, config, keys, lambda name: table[name].to_ours(files.read), tokenizer
        )
        if check:
            if theirs is not None and (kept := checkpoint.load_tokenizer()) is not None:
                compare_tokenizers(kept, theirs, config.vocab_size, "Name the tokenizer's own file with --tokenizer")
            compare_logits(*stored_model(checkpoint), folder, their_config)


def _settle_head(files: TensorFiles, table: dict[str, WeightMapping]) -> None:
    """The head goes by two names. If it is tied, a file may hold it, the embedding, or both."""
    head = next((name for name in _HEAD_NAMES if name in files.places), None)
    if head is None:
        return
    (embedding,) = table["embedding.weight"].theirs
    if "head.weight" in table:
        table["head.weight"] = replace(table["head.weight"], theirs=(head,))
    elif embedding not in files.places:
        table["embedding.weight"] = replace(table["embedding.weight"], theirs=(head,))
    elif torch.equal(files.read(head), files.read(embedding)):
        del files.places[head]
    else:
        raise CheckpointError(f"{head} differs from {embedding}. Set tie_word_embeddings to false in config.json")
