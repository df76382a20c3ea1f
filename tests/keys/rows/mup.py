"""muP and its coordinate check."""

from tests.keys.rows.model import LOGITS
from tests.keys.table import ShownBy, row, rows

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
    *(
        ShownBy(key, "tests/verification/test_coordinates.py::test_the_command_writes_a_page_and_nothing_else")
        for key in ("coord_check", "coord_check_widths")
    ),
]
