"""The changes of tree that a diagnosis advises. Each was replayed, and is given with its price."""

from itertools import groupby

import numpy as np

from ..prices import CLEAR_GAIN, Prices, Size
from ..statistics import Estimate
from .summary import Diagnosis


def priced_steps(diagnosis: Diagnosis, prices: Prices) -> list[str]:
    """For each load, the fastest of the usual sizes that surely accept more and are surely faster."""
    if diagnosis.priced_as is None or not diagnosis.gains:
        return []
    tree, nodes = diagnosis.priced_as
    gains = {
        size: np.array([gain.value, gain.low, gain.high]) for size, gain in diagnosis.gains if gain.low > 1
    }
    best: dict[int, tuple[Size, np.ndarray]] = {}
    for requests in prices.loads:
        seconds = prices.steps(tree).at(nodes, requests)
        speeds = [(size, speed * seconds) for size, speed in prices.speeds(gains, requests).items()]
        if paying := [(size, speed) for size, speed in speeds if speed[0] >= CLEAR_GAIN and speed[1] > 1]:
            best[requests] = max(paying, key=lambda pair: pair[1][0])

    steps = []
    length = diagnosis.accept_length.value
    for size, group in groupby(best, lambda requests: best[requests][0]):
        loads = list(group)
        slowest = min((best[requests][1] for requests in loads), key=lambda speed: speed[0])
        at = " to ".join(map(str, sorted({loads[0], loads[-1]})))
        steps.append(
            f"With {at} at once, tree={size[0]} tree.budget={size[1]} takes the accept length from "
            f"{length:.2f} to {length * gains[size][0]:.2f}, and is {Estimate(*slowest)} times as fast."
        )
    steps = steps or ["No chain or ddtree of a usual size both accepts more and is faster."]
    return [*steps, f"That is by replay, priced with {prices.source}."]
