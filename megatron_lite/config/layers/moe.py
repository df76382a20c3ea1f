"""The keys of the FFN `moe`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.layers.mlp import FeedForwardKeys, MLPConfig
from megatron_lite.config.layers.shared import SAME_FUNCTION, AboveZero
from megatron_lite.config.precision import KernelConfig
from megatron_lite.config.section import Count, KeyProblem, NonNegative, Positive

_IN_GROUPS = OnlyIf(lambda keys: keys.moe_num_groups > 1, "moe_num_groups is 1")


class MoEConfig(FeedForwardKeys):
    moe_num_experts: Positive = 1
    """The routed experts in each layer. Without `ffn_config`, more than 1 turns the MLPs into experts."""

    moe_top_k: Positive = 1
    """The experts that each token goes to. No token is ever dropped."""

    moe_router_type: Literal["sinkhorn", "topk", "sigmoid"] = "sinkhorn"
    """`topk` weighs the best experts by a softmax over all, and `sigmoid` each by its own logit's sigmoid. `sinkhorn`
    is `sigmoid` if `moe_top_k` is 1 and else `topk`, but in training it first balances each sequence's choices."""

    moe_renormalize: bool = False
    """Divide the chosen experts' weights by their sum."""

    moe_routed_scale: AboveZero = 1.0
    """Then multiply them by this."""

    moe_num_groups: Positive = 1
    """Divide the experts into this many groups of neighbours, as DeepSeek-V3 does."""

    moe_top_groups: Annotated[Positive | None, _IN_GROUPS] = None
    """A token chooses its experts within this many groups: those whose two best scores have the largest sum."""

    moe_ffn_hidden_size: Positive | None = None
    """The true hidden width of each routed expert. By default the MLP's."""

    moe_use_bias: bool = False
    """Biases in the routed experts. GPT-NeoX's have none, whatever `use_bias_in_mlp` says."""

    moe_latent_size: Positive | None = None
    """The routed experts work at this width, between two projections from and to `hidden_size`, as in Nemotron 3."""

    moe_shared_ffn_hidden_size: Count = 0
    """The true hidden width of an MLP that every token also passes through: all shared experts side by side."""

    moe_shared_gate: Annotated[
        bool, OnlyIf(lambda keys: keys.moe_shared_ffn_hidden_size, "there is no shared expert", refuse=True)
    ] = False
    """Weigh the shared expert by the sigmoid of a learned logit, as Qwen3-Next does."""

    moe_selection_bias: bool | None = None
    """Add a saved bias to each expert's score when choosing, but not when weighing. By default there is one only with
    `moe_bias_update_rate`."""

    moe_bias_update_rate: Annotated[NonNegative, SAME_FUNCTION] = 0.0
    """After each step, raise that bias by this much for the experts that got fewer tokens than the mean, and lower it
    for those that got more."""

    moe_aux_loss_weight: Annotated[NonNegative, SAME_FUNCTION] = 0.0
    """The weight of each layer's balance loss, which is taken per sequence and is 1 at an even load."""

    moe_z_loss_weight: Annotated[NonNegative, SAME_FUNCTION] = 0.0
    """The weight of each layer's router z-loss: the squared logsumexp of a token's logits."""

    moe_jitter_eps: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None,
        SAME_FUNCTION,
        OnlyIf(lambda keys: keys.moe_router_type != "sinkhorn", "the sinkhorn router takes no noise"),
    ] = None
    """In training, multiply the router's input by uniform noise within this distance of 1."""

    finetuning_keys = (
        *("moe_top_k", "moe_router_type", "moe_renormalize", "moe_routed_scale"),
        *("moe_num_groups", "moe_top_groups", "moe_selection_bias"),
    )
    training_keys = ("moe_aux_loss_weight", "moe_z_loss_weight", "moe_bias_update_rate", "moe_jitter_eps")

    @property
    def routed_experts(self) -> int:
        return self.moe_num_experts

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.mlp_width

    @property
    def width_keys(self) -> tuple[str, ...]:
        return (*super().width_keys, "moe_ffn_hidden_size", "moe_shared_ffn_hidden_size", "moe_latent_size")

    @property
    def reads_mlp_width(self) -> bool:
        return self.moe_ffn_hidden_size is None

    @property
    def reads_mlp_bias(self) -> bool:
        return bool(self.moe_shared_ffn_hidden_size or self.moe_latent_size)

    @property
    def has_selection_bias(self) -> bool:
        return self.moe_selection_bias or self.moe_bias_update_rate > 0

    @property
    def scores_by_sigmoid(self) -> bool:
        return self.moe_router_type == "sigmoid" or (self.moe_router_type == "sinkhorn" and self.moe_top_k == 1)

    @property
    def looks_ahead(self) -> bool:
        return self.moe_router_type == "sinkhorn"

    def upcycled_from(self) -> tuple[str, MLPConfig, str]:
        """The type and the keys of the FFN that each expert can start as a copy of, and what to tell the user."""
        if self.moe_latent_size:
            raise KeyProblem("experts of another width cannot start as copies of an MLP; remove it", "moe_latent_size")
        keys = {key: getattr(self, key) for key in MLPConfig.model_fields}
        keys |= {"ffn_hidden_size": self.expert_width, "use_bias_in_mlp": self.moe_use_bias}
        if self.moe_renormalize and self.moe_routed_scale == 1:
            outcome = "so the model begins with the base's logits"
        else:
            outcome = "BUT THE LOGITS CHANGE, since a token's weights sum to 1 only with moe_renormalize and no scale"
        return "mlp", MLPConfig.model_construct(**keys), outcome

    def function(self) -> dict[str, Any]:
        keys = {key: value for key, value in super().function().items() if key != "ffn_hidden_size"}
        return keys | {"moe_ffn_hidden_size": self.expert_width, "moe_selection_bias": self.has_selection_bias}

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"an expert's width": self.expert_width, "the shared expert's width": self.moe_shared_ffn_hidden_size}

    @property
    def training_only(self) -> str | None:
        return "the sinkhorn router" if self.moe_router_type == "sinkhorn" else None

    def notices(self, kernels: KernelConfig) -> Iterator[str]:
        if self.moe_router_type == "sinkhorn":
            yield (
                "the sinkhorn router balances each sequence, where GPT-NeoX's balances a micro-batch, so the layout "
                "cannot change the result. As there, it looks ahead in training, and is plain top-k in evaluation"
            )
        if self.moe_selection_bias is False and self.moe_bias_update_rate:
            yield "moe_selection_bias: false has no effect, since moe_bias_update_rate needs the bias"
        if self.moe_renormalize and self.moe_top_k == 1:
            yield "with moe_renormalize and moe_top_k: 1 every weight is 1, so the model's loss cannot train the router"

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        experts, groups = self.moe_num_experts, self.moe_num_groups
        if experts < 2:
            raise KeyProblem(
                "a moe layer needs at least 2 experts; set moe_num_experts", "ffn_config", "moe_num_experts"
            )
        if self.moe_top_k > experts:
            raise KeyProblem(f"a token cannot go to more than all {experts} experts", "moe_top_k", "moe_num_experts")
        if self.moe_router_type == "sinkhorn":
            others = {"moe_num_groups": groups > 1, "moe_selection_bias": self.moe_selection_bias}
            for key, is_on in (others | {"moe_bias_update_rate": self.moe_bias_update_rate > 0}).items():
                if is_on:
                    raise KeyProblem("it cannot steer the sinkhorn router; set moe_router_type: sigmoid or topk", key)
        if experts % groups:
            raise KeyProblem(
                f"{experts} experts do not make {groups} equal groups", "moe_num_groups", "moe_num_experts"
            )
        fewest = -(-self.moe_top_k * groups // experts)
        if groups > 1 and not fewest <= (self.moe_top_groups or 0) <= groups:
            raise KeyProblem(
                f"to choose {self.moe_top_k} of {experts} experts, set moe_top_groups from {fewest} to {groups}",
                "moe_num_groups",
                "moe_top_groups",
            )
        return self
