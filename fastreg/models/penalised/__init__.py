"""Lasso, ridge, elastic-net and bridge paths."""

from fastreg.models.penalised.entry import bridge, elastic_net, lasso, ridge
from fastreg.models.penalised.path import PenalisedFit, PenalisedPath

__all__ = ["PenalisedFit", "PenalisedPath", "bridge", "elastic_net", "lasso", "ridge"]
