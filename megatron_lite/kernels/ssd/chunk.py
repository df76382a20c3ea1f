"""Mamba-2's recurrence over one chunk of tokens, as matmuls, and its gradient.

Within a chunk, the output is masked attention with C as the queries, B as the keys and decays in place of a softmax.
Earlier chunks reach it only through the state. With g groups of r heads, and q tokens in the chunk:

    written: [batch, g, r, q, p]    log_decay: [batch, g, r, q]    B, C: [batch, g, q, n]    state: [batch, g, r, p, n]
"""

from torch import Tensor

# Decays are held above exp(this), far below fp32's precision, because denormal numbers slow processors down.
_SMALLEST_EXPONENT = -40.0


class Chunk:
    def __init__(self, written: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, documents: Tensor) -> None:
        """documents: [batch, 1 + q], beginning with that of the token before the chunk."""
        self.written, self.B, self.C = written, B, C
        elapsed = log_decay.cumsum(-1)
        same_document = (documents[:, 1:, None] == documents[:, None])[:, None, None]
        between = (elapsed[..., :, None] - elapsed[..., None, :]).clamp_(_SMALLEST_EXPONENT, 0.0).exp_()
        self.between = between.mul_(same_document[..., 1:].tril().to(between.dtype))
        self.from_start = (elapsed.clamp_min(_SMALLEST_EXPONENT).exp_() * same_document[..., 0])[..., None]
        self.to_end = self.between[..., -1, :, None]
        self.mixing = self.between * (C @ B.mT)[:, :, None]

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output, shaped like `written`, and the state after the chunk."""
        output = (self.mixing @ self.written).addcmul_(self.from_start, _read(state, self.C))
        return output, _write(self.to_end * self.written, self.B).addcmul_(self.from_start[..., -1:, :], state)

    def backward(self, state: Tensor, grad_output: Tensor, grad_next_state: Tensor) -> tuple[Tensor, ...]:
        """The gradients of written, log_decay, B, C and state."""
        through = self.from_start[..., -1:, :]
        grad_mixing = grad_output @ self.written.mT
        grad_scores = (grad_mixing * self.between).sum(2)
        grad_read, stored = grad_output * self.from_start, self.written * self.to_end
        grad_written = _read(grad_next_state, self.B) * self.to_end
        grad_B = grad_scores.mT @ self.C + _by_token(stored) @ grad_next_state.flatten(2, 3)
        grad_C = grad_scores @ self.B + _by_token(grad_read) @ state.flatten(2, 3)
        grad_state = _write(grad_read, self.C).addcmul_(through, grad_next_state)

        # A token's decay scales every path that crosses it: between two tokens, from the state, and to the next state.
        paths = grad_mixing.mul_(self.mixing).tril_(-1)
        ending_here = paths.sum(-1) - paths.sum(-2) + (grad_read * _read(state, self.C)).sum(-1)
        ending_here[..., -1] += (grad_next_state * state).sum((-2, -1)) * through[..., 0, 0]
        grad_log_decay = ending_here.flip(-1).cumsum(-1).flip(-1)
        grad_log_decay[..., 1:] += (grad_written * self.written).sum(-1)[..., :-1].cumsum(-1)
        return self.mixing.mT @ grad_output + grad_written, grad_log_decay, grad_B, grad_C, grad_state


def _by_token(values: Tensor) -> Tensor:
    """[batch, g, r, q, p] as [batch, g, q, r p], so that a group's heads share one matmul."""
    return values.transpose(2, 3).flatten(3)


def _read(state: Tensor, keys: Tensor) -> Tensor:
    return (keys @ state.flatten(2, 3).mT).unflatten(3, state.shape[2:4]).transpose(2, 3)


def _write(values: Tensor, keys: Tensor) -> Tensor:
    return (_by_token(values).mT @ keys).unflatten(2, (values.shape[2], values.shape[4]))
