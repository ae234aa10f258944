"""A GLM at a few λ starts from a sample of the rows, and must end where a long path does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr

LAMBDAS = np.geomspace(0.5, 1e-7, 9)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("case", ["plain", "sorted", "rare column", "outlier", "weights", "steep"])
def test_a_few_lambdas_agree_with_many(family, l1_ratio, case):
    rng, n = np.random.default_rng(0), 40_000
    X = rng.normal(size=(n, 4)) + rng.normal(size=(n, 1))
    eta, options = X @ [0.3, -0.3, 0.1, 0], {"family": family, "l1_ratio": l1_ratio}
    if case == "steep":
        eta *= 200 if family == "binomial" else 4
    y = eta > rng.logistic(size=n) if family == "binomial" else rng.poisson(np.exp(eta))
    if case == "sorted":
        X, y = X[y.argsort()], np.sort(y)
    elif case == "rare column":
        X[:, 3] = np.arange(n) < 12
    elif case == "outlier":
        X[0, 0] = 1e4
    elif case == "weights":
        options |= {"weights": rng.integers(0, 3, n), "offset": rng.normal(size=n)}
    expected = fr.elastic_net(X, y, lambdas=LAMBDAS, **options)
    for chosen in [8], [0, 3, 6]:
        found = fr.elastic_net(X, y, lambdas=LAMBDAS[chosen], **options)
        assert_allclose(found.coefs, expected.coefs[chosen], 1e-4, 1e-5)
        assert_array_equal(found.coefs == 0, expected.coefs[chosen] == 0)
    alone = fr.elastic_net(X, y, lambdas=LAMBDAS[chosen], threads=1, **options)
    assert_array_equal(alone.coefs, found.coefs)
