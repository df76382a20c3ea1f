"""A Hugging Face model's tokenizer as transformers uses it, which several files decide together."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizers import read_tokenizer
from megatron_lite.data.tokenizers.base import NoEndToken
from megatron_lite.data.tokenizers.conversion import as_backend
from megatron_lite.data.tokenizers.hugging_face import HuggingFaceTokenizer
from megatron_lite.data.tokenizers.settings import CARRIED, GENERATION_FILE, SETTINGS_FILE, Settings, as_ids
from megatron_lite.data.tokenizers.tiktoken_ranks import TiktokenTokenizer
from megatron_lite.interop.comparison import import_transformers
from megatron_lite.interop.hf_folder import download, is_hub_name, read_json
from megatron_lite.interop.hf_tokenizer_check import PLAIN_TEXTS, first_difference
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SETTINGS_FILES = (SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OLDER_DEFAULTS = (
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "early_stopping", "min_length", "max_length", "bad_words_ids", "suppress_tokens"),
)


class Imported(NamedTuple):
    tokenizer: Tokenizer | None
    theirs: Any = None
    """transformers' own, unless the tokenizer is a bare file."""


def import_tokenizer(model: Path, rows: int, name: str | None = None) -> Imported:
    """`name` is a file, folder or hub name to use in place of the model's own. `rows` are those of its embedding."""
    if name is None and not any((model / file).exists() for file in _VOCABULARY_FILES):
        return Imported(None)
    place = model if name is None else download(name, None, weights=False) if _is_on_hub(name) else Path(name)
    of_model = Settings.from_keys({}, _generation_config(model))
    stop_ids = of_model.stop_ids

    theirs = _transformers_reading(place)
    if theirs is None:
        tokenizer = _bare_file(str(name or place), as_ids(of_model.generation.get("bos_token_id")), stop_ids)
    else:
        tokenizer = _like_theirs(theirs, place, rows, stop_ids)
        asked = read_json(place / SETTINGS_FILE).get("add_bos_token") if (place / SETTINGS_FILE).exists() else None
        if asked not in (None, tokenizer.adds_bos):
            notice("add_bos_token contradicts tokenizer.json, which transformers follows. In training, see prepend_bos")
    stop_ids = stop_ids or tokenizer.settings.stop_ids
    tokenizer.settings = replace(tokenizer.settings, stop_ids=stop_ids, generation=of_model.generation)
    return Imported(tokenizer, theirs)


def _generation_config(model: Path) -> dict[str, Any]:
    """Older models have no file for it, and keep its keys in `config.json`."""
    config, has_file = read_json(model / "config.json"), (model / GENERATION_FILE).exists()
    own = read_json(model / GENERATION_FILE) if has_file else {}
    wanted = (*_TOKEN_IDS, *(() if has_file else _OLDER_DEFAULTS))
    return {key: config.get(key) for key in wanted} | {key: value for key, value in own.items() if value is not None}


def _is_on_hub(name: str) -> bool:
    return "/" in name and is_hub_name(name) and Path(name).suffix not in (".json", ".model", ".tiktoken")


def _transformers_reading(folder: Path) -> Any:
    """None without files of settings: transformers would then guess them from the model's architecture."""
    if not any((folder / name).exists() for name in _SETTINGS_FILES):
        return None
    transformers = import_transformers("importing a Hugging Face model")
    readings, failure = [], None
    for reader in (transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast):
        try:
            theirs = reader.from_pretrained(folder, trust_remote_code=False)
            readings.append((theirs, [theirs.encode(text, add_special_tokens=False) for text in PLAIN_TEXTS]))
        except Exception as error:  # it raises anything
            failure = failure or error
    if not readings:
        cause = " ".join(str(failure).split())[:200]
        notice(f"transformers cannot load the tokenizer in {folder} ({cause}), so its ids are not compared")
        return None

    # Since release 5 a model's class rebuilds the tokenizer in its own way, but the model was trained with the file.
    (by_class, class_ids), (by_file, file_ids) = readings[0], readings[-1]
    is_garbled = by_class.decode(by_class.encode("the cat", add_special_tokens=False)).strip() != "the cat"
    if class_ids != file_ids and (is_garbled or (folder / "tokenizer.json").exists()):
        notice(
            f"{type(by_class).__name__} cuts some texts differently than the model's tokenizer file, which is followed"
        )
        return by_file
    return by_class


def _like_theirs(theirs: Any, folder: Path, rows: int, stop_ids: tuple[int, ...]) -> Tokenizer:
    named = {role: str(token) for role, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    named = {role: token for role, token in named.items() if theirs.convert_tokens_to_ids(token) < rows}
    settings = Settings.from_keys(named | {key: getattr(theirs, key, None) for key in CARRIED}, {})
    added = theirs.added_tokens_decoder
    eod = named.get("eos_token") or next((added[id_].content for id_ in stop_ids if id_ in added), None)
    config = TokenizerConfig(vocab_file=str(folder), eod_token=eod, bos_token=named.get("bos_token"))

    # The file itself is kept if it gives the same ids, so that a config which names it shares the token cache.
    try:
        own = read_tokenizer(config)
    except DataError:  # such as for an EOS that only the settings add
        own = None
    if own is not None:
        own.settings = settings
        if own.vocab_size <= rows and first_difference(own, theirs, own.encode, rows) is None:
            return own
    tokenizer = HuggingFaceTokenizer(config, _within(theirs.backend_tokenizer, rows), settings)
    if own is not None and own.encode_batch(PLAIN_TEXTS) != tokenizer.encode_batch(PLAIN_TEXTS):
        notice(
            "transformers cuts some texts differently than the model's tokenizer file does, and is followed. "
            "To follow the file, name it with --tokenizer"
        )
    return tokenizer


def _within(backend: Any, rows: int) -> Any:
    """A copy without added tokens that the model has no row for, as a padding token often is."""
    parts = json.loads(backend.to_str())
    if beyond := [token["content"] for token in parts["added_tokens"] if token["id"] >= rows]:
        notice(f"the model has no row for {len(beyond):,} added token(s), such as {beyond[0]}, so they are left out")
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] < rows]
    return tokenizers.Tokenizer.from_str(json.dumps(parts))


def _bare_file(name: str, bos_ids: tuple[int, ...], stop_ids: tuple[int, ...]) -> Tokenizer:
    """The model's config names its end token, if by that id the tokenizer has a special one, or no usual one."""
    try:
        tokenizer = read_tokenizer(TokenizerConfig(vocab_file=name))
    except NoEndToken as error:
        if not (known := [error.spellings[id_] for id_ in stop_ids if id_ in error.spellings]):
            raise DataError(f"{name} has no usual end token. Give its id as eos_token_id in config.json.") from None
        return read_tokenizer(TokenizerConfig(vocab_file=name, eod_token=known[0]))
    special = {id_: token for token, id_ in tokenizer.special_tokens.items()}
    ends = [special[id_] for id_ in stop_ids if id_ in special]
    eod = tokenizer.eod_token if tokenizer.eod_id in stop_ids or not ends else ends[0]
    named = tokenizer.settings.named.get("eos_token")
    config = TokenizerConfig(vocab_file=name, eod_token=named if named in tokenizer.special_tokens else eod)
    if isinstance(tokenizer, TiktokenTokenizer) and tokenizer.bos_id in bos_ids:  # Llama 3's texts begin with it
        return HuggingFaceTokenizer(config, as_backend(tokenizer, adds_bos=True), tokenizer.settings)
    return tokenizer if config.eod_token == tokenizer.eod_token else read_tokenizer(config)
