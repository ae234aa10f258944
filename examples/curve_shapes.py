"""Tell a power law from a line, a logarithm and an exponential.

Two of the fits are of log(y), so their R-squared and AIC cannot be set beside the others'.
`compare` transforms their predictions back, and scores all four on y itself.
"""

import numpy as np

import fastreg as fr

rng = np.random.default_rng(0)
x = rng.uniform(1, 50, 200)
data = {"x": x, "y": 3 * x**0.6 * rng.lognormal(0, 0.05, len(x))}

fits = {
    "linear": fr.lm("y ~ x", data),  # y = a + b x
    "logarithmic": fr.lm("y ~ log(x)", data),  # y = a + b log(x)
    "exponential": fr.lm("log(y) ~ x", data),  # y = a exp(b x)
    "power": fr.lm("log(y) ~ log(x)", data),  # y = a x^b
}
print(fr.compare(fits, cv=10))

log_scale, exponent = fits["power"].coef
print(f"\nThe power fit is y = {np.exp(log_scale):.2f} x^{exponent:.2f}; the truth is 3 x^0.6.")
