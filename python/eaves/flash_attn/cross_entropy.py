"""flash-attn's cross entropy in torch's operators. Models import it wherever `flash_attn` can be found."""

import torch
from torch import Tensor

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: object = None,
) -> tuple[Tensor, Tensor]:
    """The loss of each row of `[B, classes]`, in f32 or wider, and its part `lse_square_scale * lse ** 2`.

    `precomputed_lse` and `inplace_backward` only save time and memory on a GPU, and have no effect.
    """
    if process_group is not None:
        raise ValueError("process_group must be None: eaves does not split a vocabulary among processes")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    losses = torch.nn.functional.cross_entropy(
        logits, labels.long(), ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if not lse_square_scale:
        return losses, torch.zeros_like(losses)
    z_losses = torch.where(labels == ignore_index, 0, lse_square_scale * logits.logsumexp(-1).square())
    return losses + z_losses, z_losses.detach()


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy_loss`, reduced as by torch's class. `return_z_loss` gives both of its results."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: object = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction is {reduction!r}; it must be "mean", "sum" or "none"')
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale = logit_scale, lse_square_scale
        self.inplace_backward, self.process_group = inplace_backward, process_group
        self.return_z_loss = return_z_loss

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        shaping = self.label_smoothing, self.logit_scale, self.lse_square_scale
        loss, z_loss = cross_entropy_loss(
            input, target, None, *shaping, self.ignore_index, process_group=self.process_group
        )
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss
