"""Fit a million generated rows, and print R's summary table and the time taken."""

from time import perf_counter

import numpy as np

import fastreg as fr

rng = np.random.default_rng(0)
X = rng.standard_normal((1_000_000, 10))
y = 2 + X @ np.linspace(0, 0.9, 10) + rng.standard_normal(len(X))

seconds = []
for _ in range(2):
    start = perf_counter()
    fit = fr.lm(X, y)
    stderr = fit.stderr  # computed on first use, so it belongs inside the timing
    seconds.append(perf_counter() - start)

print(fit.summary())
print(f"\nFitted {fit.nobs:,} rows and {len(stderr)} coefficients, with standard errors.")
print(f"First call: {seconds[0]:.2f} s (compiles the kernels, or loads them from the cache)")
print(f"Warm call:  {1000 * seconds[1]:.1f} ms")
