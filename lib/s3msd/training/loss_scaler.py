"""Dynamic loss scaling, which keeps float16 gradients from underflowing.

The trainer's scaler needs a GPU, and under DeepSpeed casts the LoRA weights to float16. This one
works on any device and for any world size.
"""

import torch
from torch import Tensor

from s3msd.utils.errors import InputError

INITIAL_SCALE = 256
GROWTH_INTERVAL = 50


class LossScaler:
    """Scale gradients by `scale`, and unscale them at the float32 LoRA weights.

    An overflowed gradient is zeroed, and the scale halves. It doubles after `GROWTH_INTERVAL`
    steps without overflow.
    """

    def __init__(self, adapter: torch.nn.Module) -> None:
        self.scale = float(INITIAL_SCALE)
        self.steps_since_overflow = 0
        self.finite_flags: list[Tensor] = []
        for weight in adapter.parameters():
            if weight.requires_grad:
                weight.register_hook(self._unscale_gradient)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scale the gradient of `loss`, but not its value."""
        return loss.detach() + self.scale * (loss - loss.detach())

    def update_scale(self) -> float:
        """Return the fraction of this step's gradients that overflowed, and adapt the scale."""
        overflowed = 1 - float(torch.stack(self.finite_flags).float().mean())
        self.finite_flags = []
        self.steps_since_overflow = 0 if overflowed else self.steps_since_overflow + 1
        if overflowed and self.scale < 1:
            raise InputError(
                f"Gradients overflow in float16 at loss scale {self.scale}. "
                "Set model.precision to bfloat16 or float32."
            )
        if overflowed:
            self.scale /= 2
        elif self.steps_since_overflow % GROWTH_INTERVAL == 0:
            self.scale = min(2 * self.scale, INITIAL_SCALE)
        return overflowed

    def _unscale_gradient(self, gradient: Tensor) -> Tensor:
        is_finite = gradient.isfinite().all()
        self.finite_flags.append(is_finite)
        return torch.where(is_finite, gradient / self.scale, 0)
