"""Choose a polynomial's degree for a noisy sine wave, then overfit it, then let the lasso choose.

Pass a file name, such as degrees.png, to save the figure; that needs matplotlib.
"""

import sys

import numpy as np

import fastreg as fr

NOISE = 0.25
rng = np.random.default_rng(1)


def noisy_sine(x):
    return {"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, NOISE, len(x))}


train, test = noisy_sine(np.linspace(0, 1, 30)), noisy_sine(rng.random(1000))


def errors(fit):
    return [fr.metrics.rmse(part["y"], fit.predict(part)) for part in (train, test)]


# Training error only falls with the degree. Cross-validation needs no test rows to see the turn.
fits = {degree: fr.lm(f"y ~ poly(x, {degree})", train) for degree in range(1, 11)}
comparison = fr.compare(fits, cv="loo")
curves = comparison.table[["train_rmse", "rmse"]].rename(columns={"rmse": "cv_rmse"})
curves["test_rmse"] = [errors(fit)[1] for fit in fits.values()]
print(curves.rename_axis("degree").round(3))
print(f"\nCross-validation chooses degree {comparison.best}. The noise alone is {NOISE}.\n")

lasso = fr.lasso("y ~ poly(x, 10)", train, cv=10).select("min")
rivals = {
    f"degree {comparison.best}": fits[comparison.best],
    "degree 26": fr.lm("y ~ poly(x, 26)", train),
    "lasso on degree 10": lasso,
}
for name, fit in rivals.items():
    print("{:20} training RMSE {:.3f}, test RMSE {:.3f}".format(name, *errors(fit)))
print("The lasso keeps degrees", *np.flatnonzero(lasso.coef[1:]) + 1)

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curves, "o-", label=["Training", "Cross-validation", "Test"])
    left.set(xlabel="Degree", ylabel="RMSE", ylim=(0, 1))
    grid = np.linspace(0, 1, 1000)
    for name, fit in rivals.items():
        right.plot(grid, fit.predict({"x": grid}), label=name)
    right.plot(train["x"], train["y"], "k.")
    right.set(xlabel="x", ylabel="y", ylim=(-2, 2))
    left.legend()
    right.legend()
    figure.savefig(sys.argv[1])
