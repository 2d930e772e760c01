"""A report as one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..terminal import plain
from .document import INFERRED, MEANINGS, Chart, Plot, Report
from .drawing import draw


def render_page(report: Report, charts: Sequence[Chart]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        report=report,
        charts=charts,
        picture=_picture,
        meanings=MEANINGS,
        inferred=INFERRED,
        made=f"roofcast {version('roofcast')}, {date.today()}",
    )
    return plain(page).plain


def _picture(plot: Plot) -> str:
    """Each plot is a picture of its own, so that a narrow screen can stack them."""
    return f"data:image/svg+xml;base64,{b64encode(draw([plot], 'svg')).decode()}"
