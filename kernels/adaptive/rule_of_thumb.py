# mypy: allow-untyped-defs
"""The chance of a proposal with no fitted scorer. It is plain arithmetic, which all three searches share.

numba's cached copy is renewed only by a change to builders/adaptive/search.py.
"""


def mixed_chance(q, share, longest_match, is_drafted):
    """The drafter's probability `q`, mixed with a `share` of the context's votes.

    A longer match is trusted more, but never above a drafter that covers the node.
    """
    trust = longest_match / (longest_match + 3 + (longest_match + 9) * is_drafted)
    return (1 - trust) * q + trust * share


def with_noise(log_odds, noise, temperature):
    """The logit of a proposal, from its odds against all unlisted tokens. `noise` is 0 where none is read.

    The target's logits differ from ours by an unknown amount, so the noise shifts the odds without deciding
    them. The unlisted tokens get the noise's mean, which is 0.58 times the temperature.
    """
    shift = noise - 0.58 * temperature * (noise != 0)
    at_most_one = temperature - (temperature - 1) * (temperature > 1)
    return (log_odds + shift) / (1 - 0.3 * at_most_one)
