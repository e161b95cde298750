import pytest
from scipy.stats import t

from ddtree.analysis.statistics import t_quantile


@pytest.mark.parametrize("freedom", [1, 2, 3, 10, 41, 1000, 10**6])
def test_the_t_quantile_is_scipys(freedom):
    for level in (1e-4, 0.02 / 15, 0.05, 0.975):
        assert t_quantile(level, freedom) == pytest.approx(t.ppf(level, freedom), rel=1e-4)
