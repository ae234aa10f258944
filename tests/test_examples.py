from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example_runs_without_warnings(run_python, script):
    assert run_python("import warnings; warnings.simplefilter('error')", script.read_text())
