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
    length = diagnosis.accept_length.value
    lengths = {size: length * np.array([gain.value, gain.low, gain.high]) for size, gain in diagnosis.gains}
    longer = {size: each for size, each in lengths.items() if each[1] > length}
    best: dict[int, Size] = {}
    gains: dict[int, np.ndarray] = {}
    for requests in prices.loads:
        now = length / prices.steps(tree).at(nodes, requests)
        # Under load a step can beat the present one and still lose to a short chain, or to no speculation.
        least = max(CLEAR_GAIN * now, prices.fastest(lengths, "chain", requests)[1][0])
        speeds = prices.speeds(longer, requests)
        if paying := [size for size, speed in speeds.items() if speed[0] >= least and speed[1] > now]:
            best[requests] = max(paying, key=lambda size: speeds[size][0])
            gains[requests] = speeds[best[requests]] / now

    steps = []
    for size, group in groupby(prices.loads, best.get):
        if size is None:
            continue
        loads = list(group)
        slowest = min((gains[requests] for requests in loads), key=lambda gain: gain[0])
        at = " to ".join(map(str, sorted({loads[0], loads[-1]})))
        steps.append(
            f"With {at} at once, tree={size[0]} tree.budget={size[1]} takes the accept length from "
            f"{length:.2f} to {lengths[size][0]:.2f}, and is {Estimate(*slowest)} times as fast."
        )
    steps = steps or ["No chain or ddtree of a usual size both accepts more and pays for its steps."]
    return [*steps, f"That is by replay, priced with {prices.source}."]
