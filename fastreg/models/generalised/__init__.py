"""Generalised linear models."""

from fastreg.models.generalised.fit import GeneralisedFit
from fastreg.models.generalised.glm import glm

__all__ = ["GeneralisedFit", "glm"]
