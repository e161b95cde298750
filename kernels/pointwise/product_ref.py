"""The matrix product in plain torch."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The function x @ weight.T + bias, for weight [outputs, inputs]."""
    return partial(F.linear, weight=weight, bias=bias)
