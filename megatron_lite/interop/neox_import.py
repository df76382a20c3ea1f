"""From one of GPT-NeoX's own checkpoints, in either of its layouts, to ours. Only the weights are carried."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.folder import latest_in, steps_in
from megatron_lite.config import NeoXArgs
from megatron_lite.config.layers.attention import AttentionConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.data import Tokenizer, load_tokenizer
from megatron_lite.interop.layers import attention_of
from megatron_lite.interop.names import Form, Stored, Table, WeightMapping, check_all_placed, weight_mappings
from megatron_lite.interop.neox_config import Evidence, read_neox_config
from megatron_lite.interop.output import check_tokenizer, new_folder, write_base_model
from megatron_lite.interop.pickles import read_pickle
from megatron_lite.utils.errors import CheckpointError, DataError
from megatron_lite.utils.notices import notice

_EMBEDDING = "0.word_embeddings.weight"
_FIRST_LAYER_SLOT = 2
_OLD_MLP_NAMES = {"dense_h_to_4h": "linear1", "dense_4h_to_h": "linear2", "w2": "linear2"}  # until September 2024
_OTHER_SPELLINGS = _OLD_MLP_NAMES | {"scale": "weight", "g": "weight"}
_BUFFERS = (".inv_freq", ".slopes")


def _table(config: ModelConfig, qkv_form: Form, is_llama_mlp: bool) -> Table:
    """GPT-NeoX's names begin with a slot: the index in its list of layers."""
    return {
        "embedding.weight": _EMBEDDING,
        "embedding.positions": "0.position_embeddings.weight",
        "blocks.#.attention_norm": "#.input_layernorm",
        "blocks.#.attention.qkv": Stored(("#.attention.query_key_value",), qkv_form),
        "blocks.#.attention.qk_norm.both": "#.attention.qk_layernorm",
        "blocks.#.attention.out": "#.attention.dense",
        "blocks.#.mlp_norm": "#.post_attention_layernorm",
        "blocks.#.mlp.up": Stored(("#.mlp.w3", "#.mlp.w1")) if is_llama_mlp else "#.mlp.linear1",
        "blocks.#.mlp.down": "#.mlp.linear2",
        "blocks.#.norm": "#.norm",
        "blocks.#.mixer": "#.mixer",
        "blocks.#.mixer.conv": Stored(("#.mixer.conv1d",), "depthwise"),
        "blocks.#.mixer.dt_bias": "#.mixer.dt_proj.bias",
        **{f"blocks.#.mixer.{each}_proj": f"#.mixer.{each}_proj" for each in ("in", "x", "dt", "out")},
        "head.norm": f"{config.num_layers + 3}.norm",
        "head.weight": f"{config.num_layers + 4}.final_linear.weight",
    }


def find_neox_step(source: Path) -> Path | None:
    """The step's folder, if `source` is one of GPT-NeoX's, or a save folder of them."""
    if not source.is_dir():
        return None
    steps, latest = list(steps_in(source).values()), latest_in(source)
    step = next((each for each in steps if each.name == latest), steps[-1] if steps else source)
    return step if any(step.glob("*_states.pt")) else None


def import_neox(
    step: Path,
    out: Path,
    tokenizer: Tokenizer | None,
    configs: Sequence[Path],
    overrides: Mapping[str, Any],
    gqa_layout: str | None = None,
) -> None:
    with new_folder(out) as scratch:
        shards = _Shards(step)
        if not (configs := configs or sorted(file for file in step.glob("configs/*") if file.is_file())):
            raise CheckpointError(f"{step} has no configs folder. Name the run's config files with --config")
        evidence = shards.evidence()
        args, keys, is_old = read_neox_config(configs, overrides, evidence)
        config = args.model
        tokenizer = tokenizer or _own_tokenizer(args)
        check_tokenizer(tokenizer, config, step)

        names = _table(config, _qkv_form(attention_of(config), is_old, gqa_layout), evidence.is_llama_mlp)
        table = {mapping.ours: mapping for mapping in weight_mappings(names, config, _FIRST_LAYER_SLOT)}
        check_all_placed(table.values(), {name for name in shards.places if not _is_unused(name, config)}, step)
        write_base_model(scratch, out, config, keys, lambda name: _joined(table[name], shards, config), tokenizer)
    notice("only the weights were imported: training on from them starts the optimizer and the schedule anew")


def _qkv_form(config: AttentionConfig | None, is_old: bool, layout: str | None) -> Form:
    if config is None or config.kv_heads == config.heads:
        if layout:
            notice("--gqa-layout has no effect, since the model has no grouped heads")
        return "by_head"
    if layout is None and not is_old:
        notice(
            "the grouped-query QKV matrices are read in GPT-NeoX's layout since November 2024. The checkpoint does not "
            "show its age: if it is older, the result is garbage, and it needs --gqa-layout interleaved"
        )
    is_interleaved = layout == "interleaved" if layout else is_old
    if is_interleaved and config.kv_heads * config.head_width % config.heads:
        raise CheckpointError("heads of this size cannot be interleaved. Import with --gqa-layout contiguous")
    return "by_head" if is_interleaved else "plain"


class _Shards:
    """Each tensor-parallel rank's shard of each tensor, by a name that is the same in both layouts."""

    def __init__(self, step: Path) -> None:
        self.step = step
        self.places: dict[str, dict[int, tuple[Path, str]]] = {}
        layer_files = sorted(step.glob("layer_*-model_*-model_states.pt"))
        self.is_pipeline = bool(layer_files)
        for file in layer_files or sorted(step.glob("mp_rank_*_model_states.pt")):
            *slot, rank = map(int, re.findall(r"\d+", file.name))
            for key, value in self._tensors_in(file).items():
                if isinstance(value, Tensor):
                    parts = [*map(str, slot), *key.removeprefix("sequential.").split(".")]
                    name = ".".join(_OTHER_SPELLINGS.get(part, part) for part in parts)
                    self.places.setdefault(name, {})[rank] = (file, key)
        if _EMBEDDING not in self.places:
            raise CheckpointError(
                f"{step} holds no embedding in mp_rank_* or layer_* files. Copy the step's whole folder; "
                "a checkpoint saved under ZeRO-3 cannot be imported"
            )
        self.ranks = 1 + max(rank for ranks in self.places.values() for rank in ranks)

    def evidence(self) -> Evidence:
        words = {word for ranks in self.places.values() for _, key in ranks.values() for word in key.split(".")}
        down = next((name for name in self.places if name.endswith(".mlp.linear2.weight")), None)
        return Evidence(
            vocab_size=sum(len(shard) for shard in self.read(_EMBEDDING)),
            tensor_size=self.ranks,
            is_pipeline=self.is_pipeline,
            has_old_names=not words.isdisjoint(_OLD_MLP_NAMES),
            is_llama_mlp="w1" in words,
            mlp_width=None if down is None else sum(shard.shape[-1] for shard in self.read(down)),
        )

    def read(self, name: str) -> list[Tensor]:
        if missing := [rank for rank in range(self.ranks) if rank not in self.places[name]]:
            raise CheckpointError(f"{self.step} lacks rank {missing[0]}'s shard of {name}. Copy the whole folder")
        return [self._tensors_in(file)[key].detach() for _, (file, key) in sorted(self.places[name].items())]

    def _tensors_in(self, file: Path) -> dict[str, Any]:
        contents = read_pickle(file)
        return contents if self.is_pipeline else contents.get("module") or {}


def _joined(mapping: WeightMapping, shards: _Shards, config: ModelConfig) -> Tensor:
    """Reorder each rank's shard to our layout, then place it as our own tensor-parallel sharding would."""
    name, sharding = mapping.theirs[0], mapping.sharding
    stored = {
        each: [shard.flatten() if "qk_layernorm" in each else shard for shard in shards.read(each)]
        for each in mapping.theirs
    }
    if mapping.ours == "head.weight" and shards.ranks > 1 and len(stored[name][0]) == config.vocab_size:
        notice(
            "this head is row-parallel, as was GPT-NeoX's default until May 2023. It is imported as GPT-NeoX generated "
            "with it. GPT-NeoX trained such a head on a wrong loss, so the losses that it logged will not be matched"
        )
        sharding = replace(sharding, axis=1)
    parts = sharding.parts and tuple(part // shards.ranks for part in sharding.parts)
    local = replace(mapping, sharding=replace(sharding, shape=sharding.local_shape(shards.ranks), parts=parts))
    per_rank = [
        local.to_ours(dict(zip(stored, own, strict=True)).__getitem__) for own in zip(*stored.values(), strict=True)
    ]
    if sharding.axis is not None:
        whole = per_rank[0].new_empty(sharding.shape)
        for rank, shard in enumerate(per_rank):
            for region in sharding.shards(shard.flatten(), rank, shards.ranks):
                whole[region.slices] = region.data
        return whole
    if len(per_rank) > 1 and config.gpt_j_residual and name.endswith((".dense.bias", ".linear2.bias")):
        return torch.stack(per_rank).float().sum(0)  # each rank added its own before the ranks' results were summed
    if all(torch.equal(shard, per_rank[0]) for shard in per_rank[1:]):
        return per_rank[0]
    notice("the ranks' copies of some unsplit tensors have drifted apart, so their mean is taken")
    return torch.stack(per_rank).float().mean(0)


def _is_unused(name: str, config: ModelConfig) -> bool:
    is_tied_copy = name.startswith(f"{config.num_layers + 4}.") and "_embeddings." in name
    return name.endswith(_BUFFERS) or is_tied_copy or (config.shares_norm and ".post_attention_layernorm." in name)


def _own_tokenizer(args: NeoXArgs) -> Tokenizer | None:
    try:
        return load_tokenizer(args.tokenizer) if args.tokenizer.is_set else None
    except DataError as error:  # a path on the machine that trained it, as a rule
        raise DataError(f"{error} Here, name the run's tokenizer with --tokenizer.") from None
