import pytest

from ddtree import DDTreeError, SamplingParams


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"max_tokens": 0},
        {"top_k": 1.5},
        {"seed": "1"},
    ],
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(DDTreeError, match=next(iter(bad))):
        SamplingParams(**bad)
