"""An exponential moving average (EMA) of a network's parameters."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ddb.models.segmenter import Segmenter


class EmaTeacher:
    """Averages parameters only. Batch norm uses per-batch statistics, unless they are frozen."""

    def __init__(self, online: Segmenter, momentum: float, dropout: bool = False) -> None:
        self.network = copy.deepcopy(online).eval().requires_grad_(False)
        is_frozen = self.network.frozen_statistics
        torch.func.replace_all_batch_norm_modules_(
            self.network.decoder if is_frozen else self.network
        )
        for layer in self.network.modules():
            if isinstance(layer, nn.Dropout | nn.Dropout2d):
                layer.train(dropout)
        self.momentum, self.last_step = momentum, -1
        self.ema_parameters = list(self.network.parameters())
        self.online_parameters = list(online.parameters())

    def update(self, step: int) -> None:
        """Update with decay min(step / (step + 1), momentum): a cumulative mean at first."""
        if step == self.last_step:  # another micro-batch of the same step
            return
        self.last_step = step
        update_average = get_ema_multi_avg_fn(min(step / (step + 1), self.momentum))
        update_average(self.ema_parameters, self.online_parameters, step)
