"""A family with its link: means, deviances and likelihoods, for arrays wherever they lie."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastreg.arguments import check_choice
from fastreg.data.device import device_of, is_on_device, on_callers_stream
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import warn
from fastreg.kernels.glm.families import DISTRIBUTIONS, FAMILIES, Family, KernelFamily, row_values
from fastreg.kernels.glm.links import IDENTITY, INVERSE, LINKS, LOG
from fastreg.kernels.predict_few import invert_link
from fastreg.lazy import lazy

_DEVICE_ROWS = 2**23
ClassFamily = Literal["multinomial", "ordinal"]  # which have solvers of their own
CLASS_FAMILIES = get_args(ClassFamily)
_AS_IN_R = {"Gamma": "gamma", "inverse.gaussian": "inverse_gaussian"}


def _erfc(x: Floats) -> Floats:
    from scipy.special import erfc

    return erfc(x)


# The primitives of families and links, for arrays.
ARRAYS = SimpleNamespace(
    erfc=_erfc,
    **{
        name: getattr(np, name)
        for name in ("exp", "expm1", "log", "sqrt", "where", "minimum", "maximum", "sign")
    },
)


def spans_of(vector: Array) -> list[tuple[int, int]]:
    """Cut a vector into ranges whose temporaries stay in cache, or keep a GPU busy."""
    if not is_on_device(vector):
        return list(row_ranges(len(vector)))
    starts = range(0, len(vector), _DEVICE_ROWS)
    return [(start, min(start + _DEVICE_ROWS, len(vector))) for start in starts]


class Outcomes(NamedTuple):
    """A summary of the response in the rows that have weight."""

    nobs: int
    weight: float
    mean: float
    deviance: float  # about the mean
    lowest: float
    highest: float
    fractional: bool  # False if all are small whole numbers
    constant: float  # the part of the log-likelihood that depends on neither mean nor dispersion


class RowValues(NamedTuple):
    """What follows for some rows from their predictor."""

    mean: Floats
    variance: Floats
    working_weight: Floats
    pearson: Floats
    deviance_residual: Floats
    working_residual: Floats


def family_named(name: str, link: str | None = None, value: float | None = None) -> LinkedFamily:
    """Return a family with a link, by default its first, and any `value` of its option."""
    if not (type(name) is str and (link is None or type(link) is str) and (name, link) in _LINKED):
        name = _AS_IN_R.get(name, name) if isinstance(name, str) else name
        check_choice(
            "family",
            name,
            [*FAMILIES, *CLASS_FAMILIES] if str(name) not in CLASS_FAMILIES else FAMILIES,
        )
        if link is not None:
            links = [LINKS[code].name for code in FAMILIES[name].links]
            check_choice(f"link for the {name} family", link, links)
    return _LINKED[name, link] if value is None else _at_value(_LINKED[name, link], value)


@lru_cache(maxsize=32)
def _at_value(family: LinkedFamily, value: float) -> LinkedFamily:
    if family.option is None or not family.option.is_valid(value):
        raise ValueError(f"The {family.name} family cannot have the parameter {value:g}.")
    return replace(family, value=value, **family.option.members(value))


def family_with(name: str, link: str | None, **options: object) -> LinkedFamily:
    """Like `family_named`, with the keywords of all families' options as the user gave them."""
    family = family_named(name, link)
    option, value = family.option, None
    for keyword, given in options.items():
        if given is not None and (option is None or option.name != keyword):
            (owner,) = (
                own.name for own in FAMILIES.values() if own.option and own.option.name == keyword
            )
            raise ValueError(f"{keyword}= is for family={owner!r}, not {family.name!r}.")
        value = value if given is None else given
    if option is None or (value is None and option.is_estimated):
        return family
    if isinstance(value, bool) or not isinstance(value, Real) or not option.is_valid(float(value)):
        raise ValueError(
            f"The {family.name} family needs {option.name}=, a number {option.requirement}, "
            f"not {value!r}."
        )
    return _at_value(family, float(value))


@dataclass(frozen=True, eq=False)
class LinkedFamily(Family):
    """A family's record, and all that follows from it under one of its links."""

    link_code: int
    value: float | None = None  # of its option; None if there is none, or it is yet to be estimated

    def __reduce__(self) -> tuple[Any, ...]:
        return family_named, (self.name, self.link, self.value)

    def at(self, value: float | None) -> LinkedFamily:
        return family_named(self.name, self.link, value)

    @property
    def needs_value(self) -> bool:
        return self.option is not None and self.value is None

    @property
    def link(self) -> str:
        return LINKS[self.link_code].name

    @property
    def is_canonical(self) -> bool:
        """Whether scoring is Newton's method, which doubles the digits at each step."""
        return self.distribution.canonical_link == self.link_code

    @property
    def is_logarithmic(self) -> bool:
        """Whether the predictor has no units, and takes a mean to 0 or 1 only at infinity."""
        return self.link_code <= LOG

    @property
    def is_signed(self) -> bool:
        """Whether means may be negative, so that their size says nothing of their noise."""
        return self.support.lowest < 0

    @property
    def deviance_has_units(self) -> bool:
        """Whether a row's usual deviance must be learnt from the data, instead of being near 1."""
        return not 1 <= self.variance_power <= 2

    @property
    def valid_predictors(self) -> tuple[float, float]:
        """The open interval of predictors whose means the family and the link allow."""
        if not self._can_leave_range:
            return LINKS[self.link_code].above, math.inf
        top = math.inf if LINKS[self.link_code].has_pole else self.predictor(self.support.highest)
        return -math.inf if self.is_logarithmic else 0.0, top

    @lazy
    def _can_leave_range(self) -> bool:
        is_bounded_above = self.link_code >= LOG and self.support.highest < math.inf
        is_any_sign = self.link_code == IDENTITY or LINKS[self.link_code].has_pole
        return is_bounded_above or (is_any_sign and not self.is_signed)

    def for_kernels(self, outcomes: Outcomes) -> KernelFamily:
        """Choose the cheapest form of the family, and a central mean that is inside its range."""
        centre = outcomes.mean
        if self.is_classifier and not 0 < centre < 1:
            centre = (outcomes.nobs * centre + 0.5) / (outcomes.nobs + 1)
        elif not (centre > 0 or (centre and self.link_code in (IDENTITY, INVERSE))):
            centre = outcomes.highest if outcomes.highest > 0 else 1.0
        is_binary = not outcomes.fractional and (self.is_classifier or outcomes.highest <= 1)
        code = DISTRIBUTIONS.index(self.binary if is_binary else self.distribution)
        return KernelFamily(code, self.link_code, centre, self.parameter)

    def forbids(self, y: Any) -> Any:
        return (y < self.support.lowest) | (y > self.support.highest)

    def predictor(self, mean: float) -> float:
        """Apply the link, perhaps only roughly."""
        with np.errstate(all="ignore"):
            return float(LINKS[self.link_code].forward(ARRAYS, np.float64(mean)))

    def variance(self, mean: Floats) -> Floats:
        """Return V(μ), the variance at a unit weight and dispersion."""
        with np.errstate(all="ignore"):
            return (
                self.distribution.error(ARRAYS, mean, mean, 1 - mean, self.parameter)[1] + 0 * mean
            )

    def unit_deviance(self, y: Floats, mean: Any) -> Floats:
        """Return each row's deviance for a unit weight."""
        with np.errstate(all="ignore"):
            return self.distribution.deviance(ARRAYS, y, mean, 1 - mean, self.parameter)

    def loglik(self, deviance: Any, outcomes: Outcomes) -> Any:
        """Return the log-likelihood as R has it, or NaN for a quasi family."""
        if self.likelihood is None:
            return math.nan
        rest = self.likelihood.of_deviance(deviance, outcomes.nobs, outcomes.weight)
        return outcomes.constant + rest

    def rows(self, y: Floats, weights: Floats | float, eta: Floats) -> RowValues:
        if is_on_device(eta):
            from fastreg.passes.gpu.row_passes import values_of_rows  # needs the extra `gpu`

            codes = DISTRIBUTIONS.index(self.distribution), self.link_code
            return RowValues(*values_of_rows(codes, y, weights, eta, self.parameter))
        values = row_values(LINKS[self.link_code].inverse, *self.distribution[:2])
        with np.errstate(all="ignore"):
            found = values(ARRAYS, y.astype(float, copy=False), weights, eta, self.parameter)
        return RowValues(*found)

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

    def predictions(self, eta: Floats) -> Floats:
        """Like `means_in_place`, for new rows: a mean outside the family's range is NaN."""
        mean = self.means_in_place(eta)
        if not self._can_leave_range:
            return mean
        with on_callers_stream(device_of(mean)):
            count = int(np.count_nonzero(outside := self.forbids(mean)))
            mean[outside] = np.nan
        if count:
            safe = "logit" if self.is_classifier else "log"
            warn(
                f"For {count:,} of the rows the {self.link} link gives a mean that the {self.name} "
                "family does not allow, so their predictions are NaN. The model does not hold "
                f"there; with link={safe!r} every mean is valid."
            )
        return mean

    def interval(self, centre: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats, Floats]:
        """Carry a predictor and its limits over to the mean, within the family's range."""
        mean, limits = self.predictions(centre), self._mean_range(low, high)
        if self._can_leave_range:
            limits = (limit.clip(*self.support[:2]) + 0 * mean for limit in limits)  # type: ignore[assignment]
        return mean, *limits

    def _mean_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the least and greatest mean between two predictors, the first the lower."""
        if self.link == "sqrt":
            low, high = np.maximum(low, 0.0), np.maximum(high, 0.0)
        if not LINKS[self.link_code].has_pole:
            return self.mean(low), self.mean(high)
        spans_pole = (low <= 0) & (high >= 0)
        least = self.mean(high)
        if self.is_signed:
            least = np.where(spans_pole, -np.inf, least)
        return least, np.where(spans_pole, np.inf, self.mean(low))


_LINKED: dict[tuple[str, str | None], LinkedFamily] = {
    (name, LINKS[code].name): LinkedFamily(**vars(family), link_code=code)
    for name, family in FAMILIES.items()
    for code in family.links
}
_LINKED |= {(name, None): _LINKED[name, LINKS[own.links[0]].name] for name, own in FAMILIES.items()}


class InverseLink(NamedTuple):
    """The mean as a function of one predictor, with its derivatives."""

    code: int

    def at(self, eta: Floats) -> tuple[Floats, Floats]:
        mean, _, slope = LINKS[self.code].inverse(ARRAYS, eta)
        return mean, slope[None]

    def bend(self, eta: Floats, means: Floats, jacobian: Floats, step: Floats) -> Floats:
        return jacobian * (LINKS[self.code].bend(eta, means) * step)
