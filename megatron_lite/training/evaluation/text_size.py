"""The loss per unit of text, which can be compared between tokenizers."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.data import Tokenizer
from megatron_lite.parallel.mesh import Group


class TextSize:
    """Counts the characters and UTF-8 bytes of the targets. The end of a document counts as one of each."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._characters = self._bytes = 0

    def add(self, targets: Tensor) -> None:
        """[..., length] on the host, negative where nothing is predicted."""
        for row in targets.flatten(0, -2).numpy():
            row = row[row >= 0]
            is_end = row == self._tokenizer.eod_id
            text = self._tokenizer.decode(row[~is_end].tolist())
            ends = int(np.count_nonzero(is_end))
            self._characters += len(text) + ends
            # A character that the row's edge has cut comes back as U+FFFD, whose three bytes were not in the text.
            self._bytes += len(text.encode()) - 2 * text.count("\ufffd") + ends

    def metrics(self, summed_loss: float, dp: Group, device: torch.device) -> dict[str, float]:
        """Collective."""
        counts = torch.tensor([self._characters, self._bytes], device=device)
        if dp.size > 1:
            dist.all_reduce(counts, group=dp.handle)
        per_character, per_byte = (summed_loss / max(1, count) for count in counts.tolist())
        return {
            "lm_loss_char_lvl_ppl": math.exp(per_character) if per_character < 700 else math.inf,
            "bits_per_byte": per_byte / math.log(2),
        }
