"""Which tokenizer is used, which data is read, and how documents become samples."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from megatron_lite.config.conditions import EVALUATES, MAY_RESUME, OnlyIf, never
from megatron_lite.config.preferences import Paths, PreferenceFiles
from megatron_lite.config.section import ONE_OR_MANY, FilePath, KeyProblem, NonNegative, Positive, Section

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

ROW_KEYS = (
    *("seq_length", "pack_impl", "append_eod", "prepend_bos", "use_labels", "chat_loss"),
    *("document_masking", "eod_mask_loss", "masked_target_ids"),
)
"""Those that say how a file becomes rows and targets."""

PackImpl = Literal["packed", "pack_until_overflow", "unpacked", "prepacked", "best_fit"]
ChatLoss = Literal["assistant", "last_turn", "all"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
TokenizerType = Literal[
    "GPT2BPETokenizer", "HFTokenizer", "HFGPT2Tokenizer", "SPMTokenizer", "TiktokenTokenizer", "CharLevelTokenizer"
]

Weights = Annotated[tuple[NonNegative, ...] | None, ONE_OR_MANY]
SetName = Annotated[str, BeforeValidator(lambda name: _checked_name(name))]


_HAS_SETS = OnlyIf(lambda keys: keys.valid_sets, "valid_sets is not set")
_READS_FILES = OnlyIf(lambda keys: keys.tokenizer_type != "CharLevelTokenizer", "CharLevelTokenizer reads no file")
_READS_MERGES = OnlyIf(lambda keys: keys.tokenizer_type in (None, "GPT2BPETokenizer"), "only GPT2BPETokenizer reads it")
_DIVIDES = OnlyIf(
    lambda keys: keys.data_path or keys.is_demo, "it divides only data_path, so nothing of train_data_paths is held out"
)
_BY_WEIGHTS = OnlyIf(lambda keys: not keys.weight_by_num_documents, "weight_by_num_documents replaces the weights")
_BY_DOCUMENTS = OnlyIf(lambda keys: keys.weight_by_num_documents, "weight_by_num_documents is off")


def _blends(*splits: Split) -> OnlyIf:
    return OnlyIf(lambda keys: any(len(keys.paths(split)) > 1 for split in splits), "there is no blend of datasets")


class TokenizerConfig(Section):
    tokenizer_type: TokenizerType | None = None
    """By default it follows from the files: `GPT2BPETokenizer` with a `merge_file`, `SPMTokenizer` for a `.model`
    file, `TiktokenTokenizer` for a `.tiktoken` file, and `HFTokenizer` otherwise."""

    vocab_file: Annotated[FilePath | None, _READS_FILES] = None
    """The tokenizer's file, a folder that holds it, a Hugging Face model name, or a tiktoken encoding name."""

    merge_file: Annotated[FilePath | None, _READS_FILES, _READS_MERGES] = None
    """The BPE merges of `GPT2BPETokenizer`."""

    eod_token: str | None = None
    """The token that ends a document. By default `<|endoftext|>`, or else the tokenizer's own end token."""

    bos_token: str | None = None
    """The token that begins a document. By default the tokenizer's own, if it has one."""

    chat_template: FilePath | None = None
    """How a conversation becomes text, in place of the tokenizer's own template: `plain`, which suits any tokenizer,
    a Jinja file, a tokenizer's folder or Hugging Face name, or the Jinja text. Checkpoints and exports carry it."""

    @property
    def is_set(self) -> bool:
        return self.tokenizer_type is not None or self.vocab_file is not None or self.merge_file is not None

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.merge_file is not None and self.vocab_file is None:
            raise KeyProblem("merge_file needs the vocabulary that belongs to it. Set vocab_file", "merge_file")
        return self


class DataStage(Section):
    from_step: Positive | None = None
    """The first step that reads the new mix."""

    from_tokens: Positive | None = None
    """In place of `from_step`: the new mix begins with the first step after this many tokens were trained on."""

    train_data_weights: Annotated[tuple[NonNegative, ...], ONE_OR_MANY]
    """One for each entry of `train_data_paths`."""

    @model_validator(mode="after")
    def _check_stage(self) -> Self:
        if (self.from_step is None) == (self.from_tokens is None):
            raise ValueError("a stage begins at from_step or at from_tokens; give one of them")
        if not any(self.train_data_weights):
            raise ValueError("its train_data_weights are all 0; give a dataset some weight")
        return self


class DataConfig(PreferenceFiles):
    data_path: FilePath | None = None
    """One dataset, which `split` divides: the prefix of a `.bin`/`.idx` pair, or a file, folder, glob or URL of token
    files or of raw data, which is tokenised once and cached. With no data key at all, the demo corpus is used."""

    split: Annotated[str, _DIVIDES] = "969, 30, 1"
    """Shares of the documents of `data_path` for training, validation and test, taken in file order."""

    train_data_paths: Paths = None
    """Datasets to blend for training, in place of `data_path`. Each entry is read as `data_path` is."""

    valid_data_paths: Annotated[Paths, EVALUATES] = None
    """Datasets to blend for validation."""

    valid_sets: Annotated[dict[SetName, FilePath], EVALUATES] = Field(default_factory=dict)
    """Named datasets, as in `{wiki: wiki.jsonl}`. Each is scored on the same tokens at every validation, and logged as
    `validation/NAME/lm_loss` and `validation/NAME/bits_per_byte`."""

    valid_tokens: Annotated[Positive | None, EVALUATES, _HAS_SETS] = None
    """Score only this many tokens from the start of each of `valid_sets`. By default all."""

    test_data_paths: Annotated[Paths, EVALUATES] = None
    """Datasets to blend for the final test."""

    train_data_weights: Annotated[Weights, _BY_WEIGHTS, _blends("train")] = None
    """Each training dataset's share of the samples. Normalised; equal by default."""

    data_stages: Annotated[tuple[DataStage, ...], ONE_OR_MANY] = ()
    """Later mixes of `train_data_paths`, in order, as in `[{from_step: 9001, train_data_weights: [1, 3]}]`."""

    valid_data_weights: Annotated[Weights, EVALUATES, _BY_WEIGHTS, _blends("valid")] = None
    """Each validation dataset's share of the samples."""

    test_data_weights: Annotated[Weights, EVALUATES, _BY_WEIGHTS, _blends("test")] = None
    """Each test dataset's share of the samples."""

    train_label_data_paths: Paths = None
    """For each training dataset, a `.bin`/`.idx` pair with one label per token. Negative labels are not learned."""

    valid_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Labels of the validation datasets."""

    test_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Labels of the test datasets."""

    weight_by_num_documents: Annotated[bool, _blends(*SPLITS)] = False
    """Replace the weights by each dataset's number of documents, raised to `weighted_sampler_alpha`."""

    weighted_sampler_alpha: Annotated[NonNegative, _BY_DOCUMENTS, _blends(*SPLITS)] = 1.0
    """The exponent of `weight_by_num_documents`: 1 is proportional to size, 0 is uniform."""

    pack_impl: PackImpl = "packed"
    """`packed` joins documents and cuts the stream into samples. `pack_until_overflow` fills a sample with whole
    documents and pads it. `unpacked` gives each document its own sample. `prepacked` is for rows that were packed
    elsewhere: each stays whole, and its documents are found from the end-of-document tokens. `best_fit` fills
    samples with whole documents so that little padding is left; it is what `packed` means for conversations."""

    allow_chopped: bool = True
    """Where documents stay whole: cut one that is longer than a sample. If false, leave it out."""

    chat_loss: ChatLoss = "assistant"
    """What is learned of a conversation: the `assistant`'s turns with their end tokens, only its `last_turn`, or `all`
    tokens."""

    jsonl_key: str | None = None
    """The field or column of raw data that holds the text, the token ids or the conversation.
    By default the first of `text`, `content`, `input_ids` and `messages` that a file has."""

    use_labels: bool = True
    """Use the `labels`, `attention_mask` and loss masks that come with ready token ids. If false, every token of
    such data is learned, padding included."""

    token_dtype: TokenDtype | None = None
    """The type of the ids in headerless token files. By default what the files beside them say, or else what the ids
    themselves show."""

    append_eod: bool = True
    """End each document of raw data with the end-of-document token."""

    prepend_bos: bool | None = None
    """Begin each document of raw data with the BOS token. By default, text gets one if its `tokenizer.json` adds it."""

    data_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Seed of the sample order. By default `seed`."""

    allow_data_change: Annotated[bool, MAY_RESUME] = False
    """Let a resumed run go on with other datasets, weights, packing or data seed than its checkpoint had."""

    data_cache_dir: FilePath | None = None
    """Folder for sample indexes, tokenised raw data and downloads. By default `.megatron-lite` beside the data or,
    where that cannot be written, the user's cache folder."""

    data_impl: Annotated[Literal["infer", "mmap"], never("token files have only one format")] = "infer"
    """The format of token files. Both values mean the memory-mapped format, which is the only one."""

    mmap_warmup: bool = False
    """Read each token file once at start-up, so that it is in the page cache."""

    @field_validator("split", mode="before")
    @classmethod
    def _accept_numbers_as_split(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(value) if isinstance(value, float) else value

    @field_validator("split")
    @classmethod
    def _check_split(cls, value: str) -> str:
        _read_split(value)
        return value

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        for split in SPLITS:
            key, paths, weights = self.paths_key(split), self.paths(split), self.weights(split)
            if paths and self.data_path is not None:
                raise KeyProblem(f"data_path and {key} exclude each other. Keep one of them", "data_path", key)
            for other in (f"{split}_data_weights", f"{split}_label_data_paths"):
                if (entries := getattr(self, other)) and len(entries) != len(paths):
                    raise KeyProblem(
                        f"{other} has {len(entries)} entries and {key} has {len(paths)}. Give one for each dataset",
                        other,
                        key,
                    )
            if paths and not any(weights):
                raise KeyProblem(f"{split}_data_weights are all 0. Give a dataset some weight", f"{split}_data_weights")
        for number, stage in enumerate(self.data_stages, 1):
            if (given := len(stage.train_data_weights)) != (needed := len(self.paths("train"))):
                raise KeyProblem(
                    f"stage {number} has {given} weights and train_data_paths has {needed}. Give one for each dataset",
                    "data_stages",
                    "train_data_paths",
                )
        if self.train_data_paths == () and self.data_path is None:
            raise KeyProblem("train_data_paths is empty. Name a dataset, or leave the key out", "train_data_paths")
        return self

    @property
    def is_demo(self) -> bool:
        """Whether no data is named at all."""
        return self.data_path is None and not any(self.paths(split) for split in SPLITS)

    @property
    def split_fractions(self) -> tuple[float, ...]:
        """The three shares of `split`, which sum to 1."""
        return _read_split(self.split)

    def has_data(self, split: Split) -> bool:
        is_divided = self.data_path is not None or self.is_demo
        return self.split_fractions[SPLITS.index(split)] > 0 if is_divided else bool(self.paths(split))

    def paths(self, split: Split) -> tuple[str, ...]:
        return self.listed(self.paths_key(split))

    def paths_key(self, split: Split) -> str:
        return f"pos_{split}_data_paths" if self.listed(f"pos_{split}_data_paths") else f"{split}_data_paths"

    def weights(self, split: Split) -> tuple[float, ...]:
        return getattr(self, f"{split}_data_weights") or (1.0,) * len(self.paths(split))

    def label_paths(self, split: Split) -> tuple[str | None, ...]:
        return getattr(self, f"{split}_label_data_paths") or (None,) * len(self.paths(split))


def _checked_name(given: Any) -> str:
    if not re.fullmatch(r"[\w.+-]+( [\w.+-]+)*", name := str(given)):
        raise ValueError(f"'{name}' becomes part of a metric's name; use letters, digits, spaces and . _ + -")
    return name


def _read_split(text: str) -> tuple[float, ...]:
    try:
        shares = [
            float(part.removesuffix("%")) for part in re.split(r"\s*[,/:;]\s*|\s+", text.strip().removesuffix(","))
        ]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise ValueError('give up to three shares, for training, validation and test, such as "969,30,1"')
    return tuple(share / sum(shares) for share in [*shares, 0.0, 0.0][:3])
