"""Base class of networks whose layers run under autocast, while other code stays in float32."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn


class MixedPrecisionModule(nn.Module):
    precision = torch.float32

    def autocast(self, inputs: Tensor) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(inputs.device.type, self.precision)
