"""What MkDocs needs to know of this project."""

import html
import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)

for decorator in "fastreg.lazy.lazy", "fastreg.core.fit.per_row":  # members, not methods
    griffe.stdlib_decorators[decorator] = {"cached", "property"}


def on_files(files, config):
    text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))


def on_page_content(content, **_):
    """Render formulas as MathML, which needs no script, and finish the pipes in tables' code."""

    def render(found):
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    content = re.sub(r"<td>.*?</td>", lambda cell: cell[0].replace("\\|", "|"), content)
    return _FORMULA.sub(render, content)
