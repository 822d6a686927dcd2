"""Renders the HTML report. A new section is a value given here and a block in `page.html`."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2
import vl_convert

from jaxtrain.core.errors import UserError, printable
from jaxtrain.core.files import explain_os_errors, is_foreign, user_path, write_atomically
from jaxtrain.report import charts, heat_maps, tables, timelines
from jaxtrain.report.runs import Run, read_runs
from jaxtrain.training.pipeline.schedule import KINDS
from jaxtrain.training.pipeline.timeline import PEAK_UNIT

MARK = " · jaxtrain</title>".encode()


def write_report(folders: Sequence[str], out: str | None = None) -> Path:
    """Writes the page, and returns its path."""
    runs = read_runs(folders)
    beside = runs[0].path if len(runs) == 1 else Path()
    path = beside / "report.html" if out is None else user_path(out)
    with explain_os_errors(f"write {path} (--out chooses another place)", UserError):
        if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
            raise UserError(f"{path} exists and is not an HTML file; give --out another name")
        if is_foreign(path, MARK):
            raise UserError(f"{path} exists, and is no jaxtrain report; give --out another name")
        write_atomically(path, render(runs))
    return path


def render(runs: list[Run]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxtrain.report", "templates"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"setting": tables.setting, "sha256": _sha256}
    templates.globals |= {"hues": charts.HUES, "dashes": charts.DASHES}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    maps = {index: heat_maps.heat_maps(run.loads) for index, run in enumerate(runs) if run.loads}
    pipelines, curves = timelines.timelines(runs), charts.charts(runs)
    style, script = (templates.get_template(name).render() for name in ("page.css", "page.js"))
    return templates.get_template("page.html").render(
        style=style,
        scripts=[_vega(), script] if curves or maps or pipelines else [],
        runs=runs,
        summary=tables.from_rows([tables.summary_row(run) for run in runs]),
        scores=tables.scores(runs),
        goodput=tables.from_rows([tables.goodput_row(run) for run in runs]),
        phases=tables.from_rows([tables.phases_row(run) for run in runs]),
        charts=curves,
        maps=maps,
        shades=heat_maps.SHADES.values(),
        pipelines=pipelines,
        kinds=KINDS,
        peak_unit=PEAK_UNIT,
        differences=tables.differences(runs),
        settings=tables.settings(runs),
    )


@cache
def _vega() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script, which takes seconds to bundle."""
    return vl_convert.javascript_bundle()  # type: ignore[call-arg]  # Its stub has no default.


def _sha256(text: str) -> str:
    """The hash by which a content security policy allows an inline script or style."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _visible(value: object) -> object:
    """Escapes control characters, and the bytes of a file's name that are not UTF-8."""
    return printable(value) if type(value) is str and not value.isprintable() else value
