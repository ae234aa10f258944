import numpy as np
import pytest

from fastreg.core.document import number
from fastreg.inference.summary import quartile_section


@pytest.mark.parametrize("size", [1, 2, 99, 100, 101, 102, 103, 5000])
def test_quartiles_are_those_of_r(size):
    values = np.random.default_rng(size).standard_t(2, size).round(2)
    expected = [number(value) for value in np.quantile(values, np.linspace(0, 1, 5))]
    assert quartile_section("Residuals", values)[1].rows == [expected]
