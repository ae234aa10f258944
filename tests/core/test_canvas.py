"""The base of every figure."""

import subprocess
import sys

import matplotlib
import pytest

from fastreg.core.canvas import literal, new_figure

PNG = b"\x89PNG"


@pytest.mark.parametrize("name", [r"$\frac{$", "cost $ and $ price", r"a\$b$", "_x", "a\nb"])
def test_names_are_drawn_as_text(name):
    figure, (axes,) = new_figure(size=(2, 2))
    axes.plot([0, 1], label=literal(name))
    (text,) = axes.legend().get_texts()
    assert not matplotlib.cbook.is_math_text(text.get_text())
    assert figure._repr_png_().startswith(PNG)


def test_show_hands_the_figure_to_pyplot(monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    figure, _ = new_figure()
    assert not pyplot.get_fignums()
    figure.show()
    pyplot.close("all")
    assert shown == [figure]


def test_missing_matplotlib_names_the_extra():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from fastreg.core.canvas import new_figure; new_figure()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "`plot` extra" in result.stderr.splitlines()[-1]
