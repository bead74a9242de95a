"""`extensions.compression` in plain PyTorch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from woodstar.runtime.backends.base import Floats, Placement
from woodstar.runtime.backends.extensions.compression import RUNNING


class Operations:
    def __init__(self, backend: object) -> None:
        """It needs nothing of the backend."""

    def pool(
        self, x: Tensor, bias: Tensor, placement: Placement, states: Sequence[Floats]
    ) -> Tensor:
        block, series, width = bias.shape
        out = x.new_zeros(len(x), 1, width)
        for sequence in np.unique(placement.sequences).tolist():
            rows = np.flatnonzero(placement.sequences == sequence)
            first, stop = placement.positions[rows[[0, -1]]] + (0, 1)
            done, finished = int(first // block), int(stop // block - first // block)
            kept = torch.from_numpy(states[sequence]).view(series, RUNNING, width)
            state = kept.to(x.device)

            # The terms of each block's row: those of each series, and last its running sums.
            values = x.new_zeros(finished + series, series * block + 1, width)
            scores, weights = torch.full_like(values, -torch.inf), torch.ones_like(values)
            blocks, places = np.divmod(placement.positions[rows].astype(np.int64), block)
            for s in range(series):
                at = blocks - done + series - 1 - s, s * block + places
                values[at], scores[at] = x[rows, 0, s], x[rows, 1, s] + bias[places, s]
                if first > max(done + s - series + 1, 0) * block:
                    scores[s, -1], weights[s, -1], values[s, -1] = state[(done + s) % series]

            top = scores.amax(1)
            shares = (scores - top[:, None]).exp().nan_to_num()  # a row may have no term yet
            total, pooled = (shares * weights).sum(1), (shares * values).sum(1)
            out[rows[places == block - 1], 0] = (pooled / total)[:finished]
            slots = (done + finished + np.arange(series)) % series
            state[slots] = torch.stack((top, total, pooled), 1)[finished:]
            kept.copy_(state)
        return out

    def unrotate(self, x: Tensor, turns: Tensor) -> None:
        (cos, sin), (left, right) = turns[:, None].chunk(2, -1), x.chunk(2, -1)
        x[:] = torch.stack((left * cos + right * sin, right * cos - left * sin), -1).flatten(-2)
