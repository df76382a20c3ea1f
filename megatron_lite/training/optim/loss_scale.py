"""Loss scaling, which lifts fp16 gradients out of the range where they would round to zero."""

from pydantic import BaseModel

from megatron_lite.config.precision import HalfPrecision

MAX_OVERFLOWS_IN_A_ROW = 50


class ScaleState(BaseModel):
    scale: float
    clean_steps: int = 0
    overflows_since_growth: int = 0
    overflows_in_a_row: int = 0

    def record(self, overflow: bool, config: HalfPrecision) -> bool:
        """Adjust the scale after a step. Returns false if no scale is left that could end the overflows."""
        self.overflows_in_a_row = (self.overflows_in_a_row + 1) * overflow
        self.clean_steps = 0 if overflow else self.clean_steps + 1
        self.overflows_since_growth += overflow
        if not config.loss_scale:
            if overflow and self.overflows_since_growth >= config.hysteresis:
                if self.scale <= config.min_loss_scale:
                    return False
                self.scale = max(self.scale / 2, config.min_loss_scale)
            elif self.clean_steps >= config.loss_scale_window:
                self.scale, self.clean_steps, self.overflows_since_growth = self.scale * 2, 0, 0
        return self.overflows_in_a_row < MAX_OVERFLOWS_IN_A_ROW


def starting_scale(config: HalfPrecision, stored: ScaleState | None) -> ScaleState:
    if stored is not None and config.loss_scale in (0, stored.scale):
        return stored
    return ScaleState(scale=config.loss_scale or 2.0**config.initial_scale_power)
