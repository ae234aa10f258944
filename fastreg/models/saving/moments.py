"""`Moments` in a file."""

from __future__ import annotations

from fastreg.data.arrays import ArrayDesign
from fastreg.models.moments import Moments
from fastreg.models.saving import shared
from fastreg.models.saving.records import Field, Json


def write_moments(moments: Moments) -> Json:
    return {
        "design": shared.write_design(moments._design),
        "moments": shared.write_moments(moments._sums),
        "weighted": moments._is_weighted,
        "n_rows": int(moments._n_rows),
        "n_dropped": int(moments.n_dropped),
    }


def read_moments(field: Field) -> Moments:
    design, n_rows = shared.read_design(field["design"]), field["n_rows"].whole()
    field["design"].require(isinstance(design, ArrayDesign), "that of an X")
    assert isinstance(design, ArrayDesign)
    return Moments(
        shared.read_moments(field["moments"], len(design.terms) + 2, fewest_rows=0),
        design,
        field["weighted"].flag(),
        n_rows,
        field["n_dropped"].whole(0, n_rows),
    )
