"""Output distributions that several families share."""

from torch import Tensor
from torch.nn.functional import logsigmoid

MIN_LOG_WIDTH = -15  # below this, log(1 − e^−width) is log(width) to float32's precision


def log_logistic_bin(
    centre: Tensor, log_width: Tensor, has_lower: Tensor | bool = True, has_upper: Tensor | bool = True
) -> Tensor:
    """The log of a standard logistic's mass in a bin. A bin with no lower or no upper edge takes that whole tail.

    Between edges a and b it is σ(b) − σ(a) = σ(b)·σ(−a)·(1 − e^(a − b)), which keeps its precision far out.
    """
    clamped = log_width.clamp(min=MIN_LOG_WIDTH)
    width = clamped.exp()
    below_upper = logsigmoid(width / 2 + centre)
    above_lower = logsigmoid(width / 2 - centre)
    between = (-(-width).expm1()).log() + (log_width - clamped)
    if has_lower is True and has_upper is True:
        return below_upper + above_lower + between
    return below_upper * has_upper + above_lower * has_lower + between * (has_lower & has_upper)
