"""muP and its coordinate check."""

from tests.keys.rows.model import LOGITS
from tests.keys.table import row, rows

MUP = {"use_mup": True, "mup_base_hidden_size": 8}

ROWS = [
    row("use_mup", True, LOGITS, {"mup_base_hidden_size": 8}),
    *rows(
        LOGITS,
        {
            "mup_base_hidden_size": 12,
            "mup_width_keys": ["num_attention_heads"],
            **dict.fromkeys(("mup_init_scale", "mup_attn_temp", "mup_output_temp", "mup_embedding_mult"), 2),
        },
        MUP,
    ),
    row("mup_rp_embedding_mult", 2, LOGITS, {"pos_emb": "learned"}),
]
