import pytest

from fastreg.models.penalised import gaussian
from fastreg.solvers.paths import from_columns, wide


@pytest.fixture(params=["summary", "columns", "descent"])
def route(request, monkeypatch):
    """Send data of any shape to one of the solvers."""
    monkeypatch.setattr(gaussian, "suits_summary", lambda *_: request.param == "summary")
    monkeypatch.setattr(wide, "_FEWEST_CANDIDATES", 3)  # so that small problems miss columns too
    if request.param == "descent":
        monkeypatch.setattr(wide, "_MOST_GRAM_COLUMNS", 2)
        monkeypatch.setattr(from_columns, "LARGEST_DECOMPOSED", 0)
    return request.param
