import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem == "five_tables"))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_example_runs_without_warnings(run_python, script):
    assert run_python("import warnings; warnings.simplefilter('error')", script.read_text())


def test_the_polynomial_example_finds_the_turn_and_draws_it(run_python, tmp_path):
    picture = tmp_path / "degrees.png"
    arguments = f"import sys; sys.argv.append({str(picture)!r})"
    output = run_python(arguments, (EXAMPLES / "polynomial_degree.py").read_text())
    errors = re.findall(r"training RMSE (\S+), test RMSE (\S+)", output)
    chosen, overfit, lasso = (tuple(map(float, pair)) for pair in errors)
    assert re.search(r"chooses degree [345]\.", output)
    assert overfit[0] < min(chosen[0], lasso[0])
    assert overfit[1] > 5 * max(chosen[1], lasso[1])
    assert picture.stat().st_size


def test_the_curve_example_finds_the_power_law(run_python):
    assert "Least held-out rmse: power" in run_python((EXAMPLES / "curve_shapes.py").read_text())
