"""Families by name: the links and responses that each allows, and its likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg.arguments import check_choice
from fastreg.data.device import device_of, on_callers_stream
from fastreg.data.parts import Floats
from fastreg.exceptions import warn
from fastreg.generalised.irls_passes import ARRAYS, Outcomes, spans_of, values_of_rows
from fastreg.kernels.glm.families import BINOMIAL, DISTRIBUTIONS, GAMMA, GAUSSIAN, LINKS, POISSON
from fastreg.kernels.rows.predict_few import invert_link
from fastreg.lazy import lazy

_LINK_CODES = {link.name: code for code, link in enumerate(LINKS)}
_DISTRIBUTIONS = {
    "binomial": BINOMIAL,
    "poisson": POISSON,
    "gamma": GAMMA,
    "gaussian": GAUSSIAN,
    "quasibinomial": BINOMIAL,
    "quasipoisson": POISSON,
}


class _Rules(NamedTuple):
    links: tuple[str, ...]  # the default first
    lowest: float
    highest: float
    requirement: str


_RULES = {
    BINOMIAL: _Rules(
        ("logit", "probit", "cloglog", "log", "identity"),
        0.0,
        1.0,
        "between 0 and 1. For counts, write cbind(successes, failures); for two codes, compare "
        "with the event, as in y == 2",
    ),
    POISSON: _Rules(("log", "identity", "sqrt", "inverse"), 0.0, math.inf, "zero or more"),
    GAMMA: _Rules(("inverse", "log", "identity", "sqrt"), math.ulp(0.0), math.inf, "above zero"),
    GAUSSIAN: _Rules(("identity", "log", "inverse", "sqrt"), -math.inf, math.inf, "finite"),
}


class RowValues(NamedTuple):
    """What follows for some rows from their predictor."""

    mean: Floats
    variance: Floats
    working_weight: Floats
    pearson: Floats
    deviance_residual: Floats
    working_residual: Floats


@dataclass(frozen=True)
class Family:
    name: str
    link: str

    @classmethod
    def named(cls, name: str, link: str | None = None) -> Family:
        if type(name) is str and link is None and name in _DEFAULTS:
            return _DEFAULTS[name]
        name = "gamma" if name == "Gamma" else name  # as R spells it
        check_choice("family", name, _DISTRIBUTIONS)
        links = _RULES[_DISTRIBUTIONS[name]].links
        if link is not None:
            check_choice(f"link for the {name} family", link, links)
        return cls(name, link or links[0])

    @property
    def distribution(self) -> int:
        return _DISTRIBUTIONS[self.name]

    @lazy
    def link_code(self) -> int:
        return _LINK_CODES[self.link]

    @property
    def is_binomial(self) -> bool:
        return self.distribution == BINOMIAL

    @property
    def estimates_dispersion(self) -> bool:
        return self.name not in ("binomial", "poisson")

    @property
    def requirement(self) -> str:
        return _RULES[self.distribution].requirement

    def forbids(self, y: Any) -> Any:
        rules = _RULES[self.distribution]
        return (y < rules.lowest) | (y > rules.highest)

    def mean(self, eta: Floats) -> Floats:
        with on_callers_stream(device_of(eta)):
            result = eta.astype(float, order="C")
        self.means_in_place(result.reshape(-1))
        return result

    def means_in_place(self, eta: Floats) -> Floats:
        """Like `mean`, for a contiguous vector."""
        if type(eta) is np.ndarray:
            invert_link(eta, self.link_code)
            return eta
        with on_callers_stream(eta.device):
            for start, stop in spans_of(eta):
                part = eta[start:stop]
                part[:] = self.rows(part, 1.0, part).mean  # which depends on no response
        return eta

    @lazy
    def _can_leave_range(self) -> bool:
        if self.is_binomial:
            return self.link in ("log", "identity")
        return self.distribution != GAUSSIAN and self.link in ("identity", "inverse")

    def predictions(self, eta: Floats) -> Floats:
        """Like `means_in_place`, for new rows: a mean outside the family's range is NaN."""
        mean = self.means_in_place(eta)
        if not self._can_leave_range:
            return mean
        with on_callers_stream(device_of(mean)):
            count = int(np.count_nonzero(outside := self.forbids(mean)))
            mean[outside] = np.nan
        if count:
            warn(
                f"For {count:,} of the rows the {self.link} link gives a mean that the {self.name} "
                "family does not allow, so their predictions are NaN. The model does not hold "
                f"there; with link={'logit' if self.is_binomial else 'log'!r} every mean is valid."
            )
        return mean

    def interval(self, centre: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats, Floats]:
        """Carry a predictor and its limits over to the mean, within the family's range."""
        mean, limits = self.predictions(centre), self._mean_range(low, high)
        if self._can_leave_range:
            rules = _RULES[self.distribution]
            limits = (limit.clip(rules.lowest, rules.highest) + 0 * mean for limit in limits)  # type: ignore[assignment]
        return mean, *limits

    def _mean_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the least and greatest mean between two predictors, the first the lower."""
        if self.link == "sqrt":
            low, high = np.maximum(low, 0.0), np.maximum(high, 0.0)
        if self.link != "inverse":
            return self.mean(low), self.mean(high)
        spans_pole = (low <= 0) & (high >= 0)
        least = self.mean(high)
        if self.distribution == GAUSSIAN:
            least = np.where(spans_pole, -np.inf, least)
        return least, np.where(spans_pole, np.inf, self.mean(low))

    def unit_deviance(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's deviance for a unit weight."""
        with np.errstate(all="ignore"):
            return DISTRIBUTIONS[self.distribution].deviance(ARRAYS, y, mean, 1 - mean)

    def rows(self, y: Floats, weights: Floats | float, eta: Floats) -> RowValues:
        return RowValues(*values_of_rows((self.distribution, self.link_code), y, weights, eta))

    def loglik(self, deviance: float, outcomes: Outcomes) -> float:
        """Return the log-likelihood as R has it, with any dispersion taken from the deviance."""
        if self.name.startswith("quasi"):
            return math.nan
        if not self.estimates_dispersion:
            return outcomes.constant - deviance / 2
        if not deviance:
            return math.inf
        if self.distribution == GAUSSIAN:
            n = outcomes.nobs
            return outcomes.constant - n / 2 * (math.log(math.tau * deviance / n) + 1)
        shape = outcomes.weight / deviance
        if shape < 1e4:
            peak = shape * (math.log(shape) - 1) - math.lgamma(shape)
        else:  # Stirling's series, where that would cancel
            peak = math.log(shape / math.tau) / 2 - 1 / (12 * shape)
        return outcomes.constant + outcomes.weight * (peak - 0.5)


_DEFAULTS = {name: Family(name, _RULES[code].links[0]) for name, code in _DISTRIBUTIONS.items()}
