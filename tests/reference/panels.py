"""Panels of workers and firms, and the same models written with dummies."""

import numpy as np
import pandas as pd


def panel(n_workers=60, n_firms=8, n_years=5, seed=0, moving=0.5):
    """Every worker has every year, so no row is a singleton."""
    rng = np.random.default_rng(seed)
    worker, year = np.divmod(np.arange(n_workers * n_years), n_years)
    steps = rng.integers(-1, 2, len(worker)) * (rng.random(len(worker)) < moving)
    firm = (worker * n_firms // n_workers + steps) % n_firms
    ability, premium = rng.normal(size=n_workers)[worker], rng.normal(size=n_firms)[firm]
    x, z, cost, tax, shock, noise = rng.normal(size=(6, len(worker)))
    x, price = x + ability + premium, cost + tax / 2 + shock + ability
    signal = x / 2 - z + ability + premium + year / 4
    return pd.DataFrame(
        {
            "y": signal - price + shock + noise,
            "count": rng.poisson(4 * np.exp(signal / 4)),
            "share": rng.binomial(10, 1 / (1 + np.exp(-signal / 3))).clip(1, 9) / 10,
            "loss": rng.gamma(8, np.exp(signal / 5)),
            "x": x,
            "z": z,
            "price": price,
            "cost": cost,
            "tax": tax,
            "w": rng.uniform(0.5, 3, len(worker)),
            "g": rng.choice(["a", "b", "c"], len(worker)),
            "worker": worker,
            "firm": firm,
            "year": year,
        }
    )


def with_dummies(formula):
    """Write the absorbed factors as terms, after the others."""
    terms, factors = formula.split(" | ")
    return " + ".join([terms, *(f"factor({name})" for name in factors.split(" + "))])
