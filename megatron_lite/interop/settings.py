"""Rules that translate settings between transformers' configs and ours, each in both directions."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from megatron_lite.config.conditions import KeyView
from megatron_lite.interop.layers import Inexpressible
from megatron_lite.utils.notices import notice

Keys = dict[str, Any]


class Rule(Protocol):
    """Translates some settings."""

    def to_ours(self, theirs: Keys) -> Keys: ...

    def to_theirs(self, config: KeyView) -> Keys: ...


@dataclass(frozen=True)
class Same:
    """A setting under two names. `source` is the property that gives ours when the key itself may be unset."""

    ours: str
    theirs: str
    source: str | None = None

    def to_ours(self, theirs: Keys) -> Keys:
        return {self.ours: theirs[self.theirs]}

    def to_theirs(self, config: KeyView) -> Keys:
        return {self.theirs: getattr(config, self.source or self.ours)}


class Fixed:
    """Our keys for which their architecture has no setting, and the one value that it has built in."""

    def __init__(self, **keys: Any) -> None:
        self.keys = keys

    def to_ours(self, theirs: Keys) -> Keys:
        return self.keys

    def to_theirs(self, config: KeyView) -> Keys:
        for key, value in self.keys.items():
            if getattr(config, key) != value:
                raise Inexpressible(key, getattr(config, key), repr(value))
        return {}


@dataclass(frozen=True)
class RmsEpsilon:
    """Theirs is always inside the root. For one outside it, the square is nearest: they agree at 0 and far off."""

    theirs: str

    def to_ours(self, theirs: Keys) -> Keys:
        return {"rms_norm_epsilon": theirs[self.theirs]}

    def to_theirs(self, config: KeyView) -> Keys:
        if config.rms_norm_epsilon_placement == "inside":
            return {self.theirs: config.rms_norm_epsilon}
        notice(
            "transformers has no rms_norm_epsilon_placement: outside, so the export is an approximation, "
            f"with {self.theirs} set to the square of rms_norm_epsilon"
        )
        return {self.theirs: config.rms_norm_epsilon**2}


class Tying:
    def to_ours(self, theirs: Keys) -> Keys:
        return {"no_weight_tying": not theirs["tie_word_embeddings"]}

    def to_theirs(self, config: KeyView) -> Keys:
        return {"tie_word_embeddings": not config.no_weight_tying}


class ActivationSetting:
    """From their name to ours. `gelu_tanh` is our `gelu` with `bias_gelu_fusion`."""

    def __init__(self, **names: str) -> None:
        self.names = names

    def to_ours(self, theirs: Keys) -> Keys:
        if (name := self.names.get(theirs["hidden_act"])) is None:
            raise Inexpressible("hidden_act", theirs["hidden_act"], ", ".join(self.names))
        return {"activation": name.removesuffix("_tanh"), "bias_gelu_fusion": name == "gelu_tanh"}

    def to_theirs(self, config: KeyView) -> Keys:
        ours = "gelu_tanh" if config.activation == "gelu" and config.bias_gelu_fusion else config.activation
        if ours not in self.names.values():
            raise Inexpressible("activation", config.activation, ", ".join(dict.fromkeys(self.names.values())))
        return {"hidden_act": next(theirs for theirs, name in self.names.items() if name == ours)}


@dataclass(frozen=True)
class RotarySetting:
    partial: bool

    def to_ours(self, theirs: Keys) -> Keys:
        rope = theirs["rope_parameters"]
        kind, share = rope["rope_type"] or "default", rope.get("partial_rotary_factor", 1.0)
        if kind in ("dynamic", "yarn") and rope.get("factor") == 1 and rope.get("attention_factor") in (None, 1):
            kind = "default"
        if kind != "default" and kind not in _SCALING_KEYS:
            raise Inexpressible("rope_scaling's rope_type", kind, "linear and llama3")
        if share != 1 and not self.partial:
            raise Inexpressible("partial_rotary_factor", share, 1)
        scaling = None if kind == "default" else {"type": kind} | {key: rope[key] for key in _SCALING_KEYS[kind]}
        return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": share, "rope_scaling": scaling}

    def to_theirs(self, config: KeyView) -> Keys:
        if config.rotary_pct != 1 and not self.partial:
            raise Inexpressible("rotary_pct", config.rotary_pct, 1)
        scaling = None
        if (ours := config.rope_scaling) is not None:
            # Releases before 4.43 take `type` and `factor`, and no other key.
            scaling = {"type" if ours.type == "linear" else "rope_type": ours.type}
            scaling |= {key: getattr(ours, key) for key in _SCALING_KEYS[ours.type]}
        # The spelling from before transformers 5, which every release and every other reader understands.
        if self.partial:
            return {"rotary_emb_base": config.rotary_emb_base, "rotary_pct": config.rotary_pct, "rope_scaling": scaling}
        return {"rope_theta": config.rotary_emb_base, "rope_scaling": scaling}


_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class Window:
    """Their width counts the query itself, and ours only the keys before it."""

    def to_ours(self, theirs: Keys) -> Keys:
        kinds = set(theirs.get("layer_types") or ["sliding_attention"])
        if kinds == {"full_attention"}:
            return {"sliding_window_width": None}
        if kinds != {"sliding_attention"} and theirs["sliding_window"] is not None:
            raise Inexpressible("layer_types", sorted(kinds), "layers of one kind")
        return {"sliding_window_width": theirs["sliding_window"] and theirs["sliding_window"] - 1}

    def to_theirs(self, config: KeyView) -> Keys:
        width = config.sliding_window_width
        return {"sliding_window": None if width is None else width + 1}


@dataclass(frozen=True)
class Heads:
    """Without `free`, there are as many key heads as query heads, and together they are as wide as the model."""

    free: bool

    def to_ours(self, theirs: Keys) -> Keys:
        keys = {"num_attention_heads": theirs["num_attention_heads"]}
        if self.free:
            keys |= {"num_kv_heads": theirs["num_key_value_heads"], "head_size": theirs["head_dim"]}
        return keys

    def to_theirs(self, config: KeyView) -> Keys:
        keys = {"num_attention_heads": config.heads}
        if self.free:
            return keys | {"num_key_value_heads": config.kv_heads, "head_dim": config.head_width}
        if config.kv_heads != config.heads:
            raise Inexpressible("num_kv_heads", config.kv_heads, "num_attention_heads")
        if config.head_width * config.heads != config.hidden_size:
            raise Inexpressible("head_size", config.head_width, "hidden_size / num_attention_heads")
        return keys


@dataclass(frozen=True)
class Mixer:
    mixer: str

    def to_ours(self, theirs: Keys) -> Keys:
        if theirs["hidden_act"] not in ("silu", "swish"):
            raise Inexpressible("hidden_act", theirs["hidden_act"], "silu")
        if self.mixer == "mamba" and theirs["time_step_rank"] != math.ceil(theirs["hidden_size"] / 16):
            raise Inexpressible("time_step_rank", theirs["time_step_rank"], "hidden_size / 16, rounded up,")
        if self.mixer == "mamba2" and not _is_unlimited(*theirs["time_step_limit"]):
            raise Inexpressible("time_step_limit", theirs["time_step_limit"], "no limit")
        inner = theirs["expand"] * theirs["hidden_size"]
        if self.mixer == "mamba":  # their Mamba-2 does not read this key
            inner = theirs.get("intermediate_size") or inner
        return {"intermediate_size": inner, "pos_emb": "none"}

    def to_theirs(self, config: KeyView) -> Keys:
        if config.pos_emb in ("learned", "sinusoidal"):  # the others never reach a Mamba layer
            raise Inexpressible("pos_emb", config.pos_emb, "none")
        expand, remainder = divmod(config.inner_size, config.hidden_size)
        if remainder:
            raise Inexpressible("intermediate_size", config.inner_size, "a multiple of hidden_size")
        keys = {"expand": expand, "residual_in_fp32": False}
        return keys | ({"num_heads": config.heads} if self.mixer == "mamba2" else {})


def _is_unlimited(lowest: float, highest: float) -> bool:
    """A time step is positive, and some writers of JSON put a huge number for infinity."""
    return lowest <= 0 and highest >= 1e30
