"""The block types that `attention_config` can name.

A block is a module with `forward(x, context)`, from the residual stream [tokens, hidden] to the same, and with
`flops_per_token(seq_length)`, its forward cost. It makes its parameters with `declare`. A registered one may
leave out the cost, and have ordinary parameters.
"""

from functools import partial

from megatron_lite.config.blocks import BLOCK_TYPE_NAMES
from megatron_lite.model.adoption import BlockType, adopted
from megatron_lite.model.attention import Attention
from megatron_lite.model.latent_attention import LatentAttention
from megatron_lite.model.mamba import MambaMixer, MixerBlock
from megatron_lite.model.mamba2 import Mamba2Mixer
from megatron_lite.model.transformer import TransformerBlock

BLOCK_TYPES: dict[str, BlockType] = {
    "global": lambda build: TransformerBlock(build, Attention(build, fused=False)),
    "flash": lambda build: TransformerBlock(build, Attention(build, fused=True)),
    "mla": lambda build: TransformerBlock(build, LatentAttention(build)),
    "mamba": lambda build: MixerBlock(build, MambaMixer(build)),
    "mamba2": lambda build: MixerBlock(build, Mamba2Mixer(build)),
}


def register_block_type(name: str, block_type: BlockType) -> None:
    """Let `attention_config` name a block of your own. Call this before reading the config."""
    if name in BLOCK_TYPES or name != name.lower():
        raise ValueError(f"a block type needs a new, lower-case name, which '{name}' is not")
    BLOCK_TYPES[name] = partial(adopted, name, block_type)
    BLOCK_TYPE_NAMES.add(name)
