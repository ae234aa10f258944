import pytest

from fastreg.penalised import gaussian_columns, gaussian_paths, working_sets


@pytest.fixture(params=["summary", "columns", "descent"])
def route(request, monkeypatch):
    """Send data of any shape to one of the solvers."""
    monkeypatch.setattr(gaussian_paths, "suits_summary", lambda *_: request.param == "summary")
    monkeypatch.setattr(
        working_sets, "_FEWEST_CANDIDATES", 3
    )  # so that small problems miss columns too
    if request.param == "descent":
        monkeypatch.setattr(working_sets, "_MOST_GRAM_COLUMNS", 2)
        monkeypatch.setattr(gaussian_columns, "LARGEST_DECOMPOSED", 0)
    return request.param
