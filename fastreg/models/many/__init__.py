"""Many least-squares fits in one call: by group, and by window."""

from fastreg.models.many.grouped import GroupedFit, lm_by
from fastreg.models.many.rolling import RollingFit, lm_rolling

__all__ = ["GroupedFit", "RollingFit", "lm_by", "lm_rolling"]
