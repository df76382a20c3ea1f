"""Finding a tokenizer's files, and choosing the class that reads them."""

import re
from collections.abc import Collection
from pathlib import Path

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import Tokenizer, UnencodableText
from megatron_lite.data.tokenizers.byte_level import ByteTokenizer
from megatron_lite.data.tokenizers.chat_templates import SHIPPED_TEMPLATES
from megatron_lite.data.tokenizers.hugging_face import HuggingFaceTokenizer, read_gpt2_files, read_tokenizer_json
from megatron_lite.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megatron_lite.data.tokenizers.settings import (
    GENERATION_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    Finder,
    Settings,
    read_template_file,
)
from megatron_lite.data.tokenizers.succession import continue_tokenizer
from megatron_lite.data.tokenizers.tiktoken_ranks import LLAMA_3_RANKS, TiktokenTokenizer, holds_ranks
from megatron_lite.utils.errors import DataError, UserError
from megatron_lite.utils.notices import notice

__all__ = ["Tokenizer", "UnencodableText", "continue_tokenizer", "load_tokenizer"]

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_JINJA = re.compile(r"\{[{%]")
_FILE_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".bpe")
_TYPE_BY_SUFFIX = {".model": "SPMTokenizer", ".tiktoken": "TiktokenTokenizer"}
_NAMES_IN_A_FOLDER = {
    "GPT2BPETokenizer": ["vocab.json"],
    "SPMTokenizer": ["tokenizer.model", "spiece.model"],
    "TiktokenTokenizer": ["tiktoken.json", "tokenizer.model"],
}
_STANDARD_NAMES = {"tokenizer.json", *(name for names in _NAMES_IN_A_FOLDER.values() for name in names)}


def load_tokenizer(config: TokenizerConfig, *, demo: bool = False, root: str | Path | None = None) -> Tokenizer:
    """Relative paths start at `root`. With `demo`, no tokenizer keys at all mean `CharLevelTokenizer`."""
    tokenizer = read_tokenizer(config, demo=demo, root=root)
    _name_unused_settings(config, tokenizer)
    return tokenizer


def read_tokenizer(config: TokenizerConfig, *, demo: bool = False, root: str | Path | None = None) -> Tokenizer:
    """The same, for a caller that applies the model's other settings itself."""
    tokenizer = _read_files(config, demo, root)
    if config.chat_template is not None:
        set_chat_template(tokenizer, config.chat_template)
    return tokenizer


def set_chat_template(tokenizer: Tokenizer, given: str) -> None:
    """`given` is a value of the key `chat_template`."""
    if given in SHIPPED_TEMPLATES or _JINJA.search(given):
        templates = {"default": SHIPPED_TEMPLATES.get(given, given)}
    elif (place := Path(given).expanduser()).is_file():
        templates = read_template_file(place)
    elif place.is_dir():
        templates = Settings.read(_in_folder(place)).templates
    elif _HUB_NAME.fullmatch(given) and "/" in given and not given.endswith((".jinja", ".j2", *_FILE_SUFFIXES)):
        templates = Settings.read(_on_hub(given, (), "chat_template")).templates
    else:
        raise DataError(
            f"chat_template {given} does not exist. Give {' or '.join(SHIPPED_TEMPLATES)}, a file, a tokenizer's "
            "folder, a Hugging Face model name, or the Jinja text."
        )
    if not _JINJA.search(templates.get("default", "")):
        raise DataError(f"chat_template {given} holds no Jinja template. Name a chat model, or a .jinja file.")
    tokenizer.settings = tokenizer.settings.with_templates(templates)


def _read_files(config: TokenizerConfig, demo: bool, root: str | Path | None) -> Tokenizer:
    if config.tokenizer_type == "CharLevelTokenizer" or (demo and not config.is_set):
        return ByteTokenizer(config)
    name = config.vocab_file or ("gpt2" if config.tokenizer_type == "HFGPT2Tokenizer" else None)
    if name is None:
        raise DataError(
            "No tokenizer file is named. Set vocab_file to a tokenizer.json, a folder or a Hugging Face model name "
            "such as EleutherAI/pythia-160m, or set tokenizer_type: CharLevelTokenizer."
        )
    try:
        return _load(config, name, Path(root or ""))
    except UserError:
        raise
    except Exception as error:  # the libraries raise anything, down to a bare Exception
        raise DataError(
            f"vocab_file {name} cannot be loaded as {config.tokenizer_type or 'a tokenizer'}: "
            f"{str(error).strip().partition(chr(10))[0].rstrip('.')}. Check the name, and that tokenizer_type fits it."
        ) from error


def _name_unused_settings(config: TokenizerConfig, tokenizer: Tokenizer) -> None:
    """As in GPT-NeoX, the tokenizer's own file decides the ids of a corpus, whatever lies beside it."""
    settings, said = tokenizer.settings, f"the tokenizer_config.json of {config.vocab_file}"
    eos = settings.named.get("eos_token")
    if config.eod_token is None and eos and tokenizer.token_id(eos) not in (None, tokenizer.eod_id):
        notice(
            f"documents end with {tokenizer.eod_token}, though {said} names {eos}. "
            "To choose, set eod_token (--eod-token on the command line)"
        )
    if lacking := [token for token in settings.added_tokens if tokenizer.token_id(token) is None]:
        notice(
            f"{said} adds {len(lacking):,} token(s), such as {lacking[0]}, which are not used here. To have them, "
            "name a tokenizer.json that `import` or transformers' save_pretrained has written"
        )
    if settings.adds_bos and not tokenizer.adds_bos:
        notice(f"add_bos_token in {said} is not read. A document begins with BOS only if prepend_bos is true")


def _load(config: TokenizerConfig, name: str, root: Path) -> Tokenizer:
    place, kind = root / name, config.tokenizer_type
    if place.is_file():
        return _load_file(config, place, _in_folder(place.parent), root)
    if place.is_dir():
        find = _in_folder(place)
    elif not _HUB_NAME.fullmatch(name) or name.endswith(_FILE_SUFFIXES):
        raise DataError(f"vocab_file {place} does not exist. Give a file, a folder or a Hugging Face model name.")
    elif kind == "TiktokenTokenizer":
        return TiktokenTokenizer(config, name, Settings())
    else:
        find = _on_hub(
            name, optional={GENERATION_FILE, TEMPLATE_FILE, *([SETTINGS_FILE] if kind == "SPMTokenizer" else [])}
        )
    wanted = _NAMES_IN_A_FOLDER.get(
        kind or "", ["tokenizer.json", "vocab.json"] + ([] if kind else ["tokenizer.model"])
    )
    for file_name in wanted:
        if file := find(file_name):
            return _load_file(config, file, find, root)
    raise DataError(f"vocab_file {name} holds no {' or '.join(wanted)}. Name the tokenizer's file itself.")


def _load_file(config: TokenizerConfig, file: Path, find_beside: Finder, root: Path) -> Tokenizer:
    kind = config.tokenizer_type or ("GPT2BPETokenizer" if config.merge_file else _TYPE_BY_SUFFIX.get(file.suffix))
    # Only a file with its standard name belongs with the other standard files around it.
    settings = Settings.read(find_beside) if file.name in _STANDARD_NAMES else Settings()
    if kind == "SPMTokenizer" and holds_ranks(file):
        if config.tokenizer_type:
            raise DataError(f"{file} holds tiktoken ranks, as Llama 3's does. Set tokenizer_type: TiktokenTokenizer.")
        tokenizer = TiktokenTokenizer(config, file, settings)
        if len(tokenizer.ranks) != LLAMA_3_RANKS:
            notice(f"{file} is not Llama 3's, but is read with that one's splitting pattern and special tokens")
        return tokenizer
    if kind == "SPMTokenizer":
        return SentencePieceTokenizer(config, file, settings)
    if kind == "TiktokenTokenizer":
        return TiktokenTokenizer(config, file, settings)
    if kind != "GPT2BPETokenizer" and file.name != "vocab.json":
        return HuggingFaceTokenizer(config, read_tokenizer_json(file), settings)
    merges = root / config.merge_file if config.merge_file else file.name == "vocab.json" and find_beside("merges.txt")
    if not merges or not merges.is_file():
        raise DataError(f"The vocabulary {file} needs its BPE merges. Set merge_file to a file that exists.")
    return HuggingFaceTokenizer(config, read_gpt2_files(file, merges), settings)


def _in_folder(folder: Path) -> Finder:
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_hub(model: str, optional: Collection[str], key: str = "vocab_file") -> Finder:
    """The `optional` files decide no id of a corpus, and are fetched only along with another."""
    import huggingface_hub as hub

    is_online = False

    def find(name: str) -> Path | None:
        nonlocal is_online
        # An earlier copy is used as it is: compute nodes often have no network, and a run must keep its tokenizer.
        if (known := hub.try_to_load_from_cache(model, name)) is not None:
            return Path(known) if isinstance(known, str) else None
        if not is_online and name in optional:
            return None
        try:
            is_online = True
            return Path(hub.hf_hub_download(model, name))
        except (hub.errors.LocalEntryNotFoundError, hub.errors.RepositoryNotFoundError) as error:
            raise DataError(
                f"{key} {model} is no file or folder here, and its {name} could not be fetched from the "
                "Hugging Face hub. Check the name and the network; a private model needs HF_TOKEN."
            ) from error
        except hub.errors.EntryNotFoundError:
            return None

    return find
