"""From a transformers model to a checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.checkpoint.model import stored_model
from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.reader import Setting
from megatron_lite.data import Tokenizer, load_tokenizer
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.interop.architectures import ARCHITECTURES, Architecture
from megatron_lite.interop.comparison import compare_logits, import_transformers
from megatron_lite.interop.hf_folder import TensorFiles, download, is_hub_name, read_json
from megatron_lite.interop.names import Link, check_all_placed, links
from megatron_lite.interop.output import check_tokenizer, new_folder, write_base_model
from megatron_lite.interop.settings import Inexpressible, Keys

MAMBA_CONTEXT = 2048  # their Mamba configs name none, and evaluation needs one
_BUFFERS = (".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq")  # which older releases saved
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight")


def import_model(
    source: str, out: Path, tokenizer: Tokenizer | None = None, revision: str | None = None, check: bool = True
) -> None:
    on_hub = is_hub_name(source)
    if revision and not on_hub:
        raise ConfigError(f"--revision is for a model on the hub, and {source} is a folder. Leave it out")
    with new_folder(out) as scratch:
        folder = download(source, revision, weights=False) if on_hub else Path(source)
        architecture, keys, config = _read_config(folder / "config.json")
        tokenizer = tokenizer or _own_tokenizer(folder)
        check_tokenizer(tokenizer, config, source)

        files = TensorFiles(download(source, revision, weights=True) if on_hub else folder)
        table = {link.ours: link for link in links(architecture.tensors, config)}
        _settle_head(files, table)
        stored = [name for name in files.places if not name.endswith(_BUFFERS)]
        check_all_placed(table.values(), stored, source)

        checkpoint = write_base_model(
            scratch, out, config, keys, lambda name: table[name].to_ours(files.read), tokenizer
        )
        if check:
            compare_logits(*stored_model(checkpoint), folder)


def _read_config(file: Path) -> tuple[Architecture, Keys, ModelConfig]:
    written = read_json(file)
    try:
        if (architecture := ARCHITECTURES.get(str(written.get("model_type")))) is None:
            raise Inexpressible("model_type", written.get("model_type"), ", ".join(ARCHITECTURES))
        if written.get("quantization_config"):
            raise Inexpressible("quantization_config", "set", "weights that are not quantised")
        keys = architecture.our_keys(_with_defaults(file))
    except Inexpressible as error:
        raise ConfigError(f"{file}: {error}") from None
    settings = {"max_position_embeddings": MAMBA_CONTEXT} | keys
    return architecture, keys, NeoXArgs({key: Setting(value, str(file)) for key, value in settings.items()}).model


def _with_defaults(file: Path) -> Keys:
    """The config as transformers understands it, with its defaults, and older spellings brought up to date."""
    transformers = import_transformers("importing a Hugging Face model")
    try:
        return transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=False).to_dict()
    except Exception as error:  # its validators raise anything
        raise ConfigError(f"{file}: transformers rejects it ({' '.join(str(error).split())}). Mend it") from error


def _own_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        return None
    return load_tokenizer(TokenizerConfig(vocab_file=str(folder)))


def _settle_head(files: TensorFiles, table: dict[str, Link]) -> None:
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
