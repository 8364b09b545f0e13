"""The page. It has no script, and refers to nothing outside itself."""

import base64
import html
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.reporting.previews import Tile
from latentcache.reporting.probes import FIT, TEST, TIE, TUNE, ProbeSuite
from latentcache.reporting.subsample import MOST_ROWS, MOST_WIDTH, ROWS_FOR_COMPONENTS
from latentcache.reporting.summary import Map, Study
from latentcache.store.snapshot import Snapshot, StoredKey

if TYPE_CHECKING:
    from latentcache.reporting import Report

_EMPTY = {"img", "meta", "br"}
_LONGEST_SIDE = 256


class Html(str):
    __slots__ = ()


Content = str | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """In an attribute's name, `_` stands for `-`, and is dropped from its end."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in _EMPTY else f"{_join(children)}</{name}>"))


def picture(pixels: Array, **attributes: object) -> Html:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(buffer, "PNG")
    content = base64.b64encode(buffer.getvalue()).decode()
    return tag("img", src=f"data:image/png;base64,{content}", **attributes)


def _join(content: Content) -> str:
    if content is None or isinstance(content, Html):
        return content or ""
    return _escape(content) if isinstance(content, str) else "".join(map(_join, content))


def _escape(words: str) -> str:
    return html.escape(text.printable(words))


_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_TASKS = 12
_METHOD = {
    "Sample": f"Up to {MOST_ROWS:,} rows of each key, evenly spaced within episodes that are taken "
    f"at random. Rows wider than {MOST_WIDTH:,} are folded to that by a random linear map.",
    "Probes": "Ridge regression from one row to a column at the same frame. A linear probe is a "
    f"guide, and a policy may get more out of a key. Of keys within {TIE} of the best, the "
    "smallest is advised.",
    "Dead": "A dimension whose deviation is under a ten-thousandth of the livelier ones'.",
    "Effective rank": "How many equal components would have the entropy of the shares of the "
    f"variance, in up to {ROWS_FOR_COMPONENTS:,} rows.",
    "Collapsed": "A dimension in which a posterior's mean has under 1% of its noise's variance.",
    "Outliers": "Sampled episodes whose rows lie at least 1.5 times as far from the middle as is "
    "usual, and five robust deviations further.",
    "Colours": "Each patch's first three principal components as red, green and blue, after the "
    "means of its place and of its frame are taken off. Grey is nothing unusual.",
}


def render(
    snapshot: Snapshot, studies: Sequence[Study], trial: ProbeSuite, report: "Report"
) -> str:
    name = snapshot.folder.path.name
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: latentcache report"),
        tag("style", Html(files(__package__).joinpath("page.css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", name),
        tag("p", _about(snapshot), class_="muted"),
        tag("p", report.verdict, id="verdict"),
        _probes(studies, trial, report),
        (tag("p", note, class_="muted") for note in report.notes),
        tag("div", (_section(study, at) for at, study in enumerate(studies)), class_="keys"),
        _tasks(snapshot),
        tag("section", tag("h2", "Method"), _facts(list(_METHOD.items())), class_="muted"),
    )
    return "<!DOCTYPE html>\n" + tag("html", head, body, lang="en") + "\n"


def _about(snapshot: Snapshot) -> str:
    manifest, source = snapshot.manifest, snapshot.manifest.source
    parts = [
        f"Version {manifest.version}",
        text.count(len(snapshot.uids), manifest.unit),
        text.count(int(snapshot.lengths.sum()), "frame") if manifest.unit == "episode" else "",
        source["fps"] and f"{source['fps']:g} fps",
        f"from {manifest.about('hub') or source['path'].rpartition('/')[2]} ({source['format']})",
    ]
    return " · ".join(filter(None, parts))


def _probes(studies: Sequence[Study], trial: ProbeSuite, report: "Report") -> Content:
    if not report.probes:
        return None
    names = list(report.baseline)

    def cell(relative: float, error: float) -> Html:
        bar = tag("span", tag("i", style=f"width:{min(relative, 1):.1%}"), class_="bar")
        share = tag("b", bar, f"{relative:.2f}")
        return tag("td", share, " ", tag("small", f"rms {error:.3g}"))

    def line(at: int, study: Study) -> Html:
        scores = (trial.scores[study.rows].get(name) for name in names)
        return tag(
            "tr",
            tag("th", tag("a", study.rows.key, href=f"#key-{at}")),
            tag("td", text.size(study.rows.spec.nbytes)),
            (cell(score.relative, score.error) if score else tag("td", "-") for score in scores),
            class_="best" if study.rows.key == report.best else None,
        )

    fit, tune, test = map(trial.count, (FIT, TUNE, TEST))
    table = tag(
        "table",
        tag("tr", (tag("th", title) for title in ("Key", "A row", *names))),
        (line(at, study) for at, study in enumerate(studies) if study.rows in trial.scores),
        tag(
            "tr",
            tag("th", "Predicting the mean"),
            tag("td"),
            (cell(1, report.baseline[name]) for name in names),
            class_="muted",
        ),
        id="probes",
    )
    caption = tag(
        "figcaption",
        f"Ridge probes, fitted on {text.count(fit, trial.unit)}, tuned on {tune:,} and scored on "
        f"{test:,}. Bold is the squared error as a share of the mean's, so lower is better. With "
        "it is the root mean square error in the dataset's units.",
    )
    return tag("figure", tag("div", table, class_="wide"), caption)


def _section(study: Study, at: int) -> Html:
    unit = study.rows.snapshot.manifest.unit
    return tag(
        "section",
        tag("h2", study.rows.key),
        (tag("p", warning, class_="warning") for warning in study.warnings()),
        _facts([*_recipe(study.rows), *_size_and_health(study)]),
        study.map and trajectories(study.map, unit),
        tag("div", (_tile(tile, study.rows) for tile in study.tiles), class_="tiles"),
        id=f"key-{at}",
    )


def _recipe(rows: StoredKey) -> Iterator[tuple[str, str]]:
    manifest = rows.snapshot.manifest
    if (entry := manifest.encoders.get(rows.stream.encoder or "")) is None:
        yield "Encoder", f"imported from {manifest.source['format']}"
        return
    hint = entry.hint
    place = hint.get("folder") or hint.get("file") or {}
    code = hint.get("module") or place.get("path", "").rpartition("/")[2]
    own = ":".join(filter(None, (code, hint.get("factory"))))
    yield "Encoder", hint.get("hub_name") or hint.get("object") or own
    yield "Recipe", text.recipe(entry.recipe)
    if args := hint.get("args"):
        yield "Arguments", ", ".join(f"{key}={value}" for key, value in args.items())
    if prompt := entry.recipe.get("prompt"):
        yield "Prompt", prompt


def _size_and_health(study: Study) -> Iterator[tuple[str, str]]:
    rows, health, unit = study.rows, study.health, study.rows.snapshot.manifest.unit
    held = len(rows.index["rows"]), "text" if rows.stream.kind == "texts" else unit
    also = " with its log-variance" * bool(study.logvar)
    yield "A row", f"{rows.spec.dtype} {list(rows.spec.shape)}"
    yield "Size", f"{text.size(study.summary()['bytes'])}{also}, for {text.count(*held)}"
    if health:
        yield "Sampled", text.count(health.sampled_rows, "row")
        yield "Dead", f"{health.dead:,} of {text.count(health.dimensions, 'dimension')}"
        yield "Effective rank", f"{health.effective_rank:,.1f}"
        if health.collapsed is not None:
            yield (
                "Collapsed",
                f"{health.collapsed:,} of {text.count(health.dimensions, 'dimension')}",
            )
        yield "Outliers", text.some_episodes(health.outliers, unit) if health.outliers else "none"


def _tile(tile: Tile, rows: StoredKey) -> Html:
    unit = rows.snapshot.manifest.unit
    place = f"{unit} {tile.episode}" + f", frame {tile.frame}" * (unit == "episode")
    shape = None if tile.seen is None else f"aspect-ratio:{tile.seen.shape[1]}/{tile.seen.shape[0]}"
    return tag(
        "figure",
        None if tile.seen is None else picture(tile.seen, alt=f"What the encoder saw of {place}"),
        None
        if tile.colours is None
        else picture(tile.colours, alt=f"The patches of {place}", class_="patches", style=shape),
        tag("figcaption", place.replace(", ", "\n")),
    )


def _tasks(snapshot: Snapshot) -> Content:
    every = map(snapshot.tasks, range(len(snapshot.uids)))
    counts = Counter(task for own in every for task in dict.fromkeys(task for _, task in own))
    facts = [
        (text.count(count, snapshot.manifest.unit), text.shorten(task, 500))
        for task, count in counts.most_common(_MOST_TASKS)
    ]
    facts += [("", f"and {len(counts) - _MOST_TASKS:,} more")] * (len(counts) > _MOST_TASKS)
    return tag("section", tag("h2", "Tasks"), _facts(facts), id="tasks") if facts else None


def _facts(facts: Sequence[tuple[str, str]]) -> Html:
    return tag("dl", ([tag("dt", name), tag("dd", value, dir="auto")] for name, value in facts))


_WIDTH, _HEIGHT, _MARGIN = 540, 280, 10
_SMOOTHING = 0.04
"""The deviation of the Gaussian that smooths a path, as a share of its length."""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
"""Okabe and Ito's, which colour-blind readers tell apart."""
_HOW = ", raw and smoothed, with a dot at the start, among other rows"


def trajectories(found: Map, unit: str) -> Html:
    every = np.concatenate([found.cloud, *found.paths.values()])
    low, reach = every.min(0), np.ptp(every, axis=0)
    room = np.array([_WIDTH, _HEIGHT]) - 2 * _MARGIN

    def place(points: Array) -> list[list[float]]:
        shares = np.where(reach > 0, (points - low) / np.where(reach > 0, reach, 1), 0.5)
        return list((_MARGIN + shares * room).round(1).tolist())

    dots = "".join(f"M{x} {y}h0" for x, y in place(found.cloud))
    marks, legend = [tag("path", d=dots, class_="cloud")], []
    for (number, path), colour in zip(found.paths.items(), _COLOURS, strict=False):
        smooth = place(_smooth(path))
        for points, kind in ((place(path), "raw"), (smooth, None)):
            line, title = " ".join(f"{x},{y}" for x, y in points), tag("title", f"{unit} {number}")
            marks.append(tag("polyline", title, points=line, stroke=colour, class_=kind))
        marks.append(tag("circle", cx=smooth[0][0], cy=smooth[0][1], r=4, fill=colour))
        legend += [" ", tag("b", str(number), style=f"color:{colour}")]
    across, down = found.shares
    return tag(
        "figure",
        tag("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Trajectories"),
        tag(
            "figcaption",
            [unit.title() + "s" * (len(found.paths) > 1), legend, _HOW] if legend else "Rows",
            f". These two principal components hold {across:.0%} and {down:.0%} of the variance.",
        ),
    )


def _smooth(path: Array) -> Array:
    along = np.linspace(0, 1, len(path))
    weights = np.exp(-0.5 * ((along[:, None] - along) / _SMOOTHING) ** 2)
    return np.asarray(weights @ path / weights.sum(1, keepdims=True))
