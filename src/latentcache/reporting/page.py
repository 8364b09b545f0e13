"""Renders the report as one HTML file, which has no script and refers to no other file."""

import base64
import html
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.resources import files

import numpy as np
from PIL import Image

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.encoders.spec import describe_encoder
from latentcache.reporting.previews import FramePreview
from latentcache.reporting.probes import SPLITS, TIE_MARGIN, ProbeSuite
from latentcache.reporting.subsample import MAX_PCA_ROWS, MAX_ROWS, MAX_WIDTH
from latentcache.reporting.summary import KeySummary, TrajectoryPlot
from latentcache.store.snapshot import Snapshot, StoredKey

_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MAX_TASKS = 12
_MAX_IMAGE_SIZE = 256, 256
_WIDTH, _HEIGHT, _MARGIN = 540, 280, 10
"""The size of a trajectory plot, in SVG units."""
_SMOOTHING = 0.04
"""The standard deviation of the Gaussian that smooths a trajectory, as a fraction of its length."""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
"""These are from Okabe and Ito's palette, which colour-blind readers can tell apart."""
_METHOD = {
    "Sample": f"Up to {MAX_ROWS:,} rows of each key, evenly spaced within episodes that are taken "
    f"at random. Rows wider than {MAX_WIDTH:,} are folded to that by a random linear map.",
    "Probes": "Ridge regression from one row to a column at the same frame. A linear probe is a "
    f"guide, and a policy may get more out of a key. Of keys within {TIE_MARGIN} of the best, the "
    "smallest is advised.",
    "Dead": "A dimension whose deviation is under a ten-thousandth of the livelier ones'.",
    "Effective rank": "How many equal components would have the entropy of the shares of the "
    f"variance, in up to {MAX_PCA_ROWS:,} rows.",
    "Collapsed": "A dimension in which a posterior's mean has under 1% of its noise's variance.",
    "Outliers": "Sampled episodes whose rows lie at least 1.5 times as far from the middle as is "
    "usual, and five robust deviations further.",
    "Colours": "Each patch's first three principal components as red, green and blue, after the "
    "means of its place and of its frame are taken off. Grey is nothing unusual.",
}


class Html(str):
    """Markup that `tag` inserts as it is. Any other string is escaped, so names stay plain text."""


Content = str | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """Build an element. Children and attributes that are None are left out.

    Write `class_` for the attribute `class`, and `aria_label` for `aria-label`.
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_markup(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    rest = "" if name in ("img", "meta") else f"{_markup(children)}</{name}>"
    return Html(f"<{name}{written}>{rest}")


def _markup(content: Content) -> str:
    """Join nested content into one string, escaping everything that is not `Html`."""
    if content is None or isinstance(content, Html):
        return content or ""
    if isinstance(content, str):
        return html.escape(text.printable(content))
    return "".join(map(_markup, content))


def render(
    summaries: list[KeySummary], suite: ProbeSuite, best: str | None, verdict: str, notes: list[str]
) -> str:
    """Return the whole page. `best`, `verdict` and `notes` are the same as in `Report`."""
    name = suite.snapshot.folder.path.name
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: latentcache report"),
        tag("style", Html(files(__package__).joinpath("page.css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", name),
        tag("p", _subtitle(suite.snapshot), class_="muted"),
        tag("p", verdict, id="verdict"),
        _probe_table(summaries, suite, best) if suite.scores else None,
        (tag("p", note, class_="muted") for note in notes),
        tag("div", (_key_section(each, n) for n, each in enumerate(summaries)), class_="keys"),
        _task_section(suite.snapshot),
        tag("section", tag("h2", "Method"), _definitions(_METHOD.items()), class_="muted"),
    )
    return "<!DOCTYPE html>\n" + tag("html", head, body, lang="en") + "\n"


def _subtitle(snapshot: Snapshot) -> str:
    manifest, source = snapshot.manifest, snapshot.manifest.source
    parts = [
        f"Version {manifest.version}",
        text.count(len(snapshot.uids), manifest.unit),
        text.count(int(snapshot.lengths.sum()), "frame") if manifest.unit == "episode" else "",
        f"{source['fps']:g} fps" if source["fps"] else "",
        f"from {manifest.about('hub') or source['path'].rpartition('/')[2]} ({source['format']})",
    ]
    return " · ".join(filter(None, parts))


def _probe_table(summaries: list[KeySummary], suite: ProbeSuite, best: str | None) -> Html:
    """Build a table with a row for each probed key, and a last row for predicting the mean."""
    rows = [tag("tr", (tag("th", title) for title in ("Key", "A row", *suite.baselines)))]
    for number, stored in enumerate(summary.stored for summary in summaries):
        if stored in suite.scores:
            link = tag("th", tag("a", stored.key, href=f"#key-{number}"))
            size = tag("td", text.size(stored.spec.nbytes))
            scores = (suite.scores[stored].get(column) for column in suite.baselines)
            cells = [_score_cell(s.relative, s.rms) if s else tag("td", "-") for s in scores]
            rows.append(tag("tr", link, size, cells, class_="best" if stored.key == best else None))
    cells = [_score_cell(1, rms) for rms in suite.baselines.values()]
    rows.append(tag("tr", tag("th", "Predicting the mean"), tag("td"), cells, class_="muted"))
    fit, tune, test = map(suite.count, SPLITS)
    caption = tag(
        "figcaption",
        f"Ridge probes, fitted on {text.count(fit, suite.unit)}, tuned on {tune:,} and scored on "
        f"{test:,}. Bold is the squared error as a share of the mean's, so lower is better. With "
        "it is the root mean square error in the dataset's units.",
    )
    return tag("figure", tag("div", tag("table", rows, id="probes"), class_="wide"), caption)


def _score_cell(relative: float, rms: float) -> Html:
    bar = tag("span", tag("i", style=f"width:{min(relative, 1):.1%}"), class_="bar")
    return tag("td", tag("b", bar, f"{relative:.2f}"), " ", tag("small", f"rms {rms:.3g}"))


def _key_section(summary: KeySummary, number: int) -> Html:
    """Build one key's section. The probe table links to it by `number`."""
    unit = summary.stored.snapshot.manifest.unit
    return tag(
        "section",
        tag("h2", summary.stored.key),
        (tag("p", warning, class_="warning") for warning in summary.warnings()),
        _definitions([*_encoder_facts(summary.stored), *_size_and_health_facts(summary, unit)]),
        _plot_figure(summary.plot, unit) if summary.plot else None,
        tag("div", (_preview_figure(each, unit) for each in summary.previews), class_="tiles"),
        id=f"key-{number}",
    )


def _encoder_facts(stored: StoredKey) -> Iterator[tuple[str, str]]:
    """Yield labels and values that say which encoder made a key, and with which settings."""
    manifest = stored.snapshot.manifest
    if (entry := manifest.encoders.get(stored.stream.encoder or "")) is None:
        yield "Encoder", f"imported from {manifest.source['format']}"
        return
    yield "Encoder", describe_encoder(entry.hint)
    yield "Recipe", text.recipe(entry.recipe)
    if args := entry.hint.get("args"):
        yield "Arguments", ", ".join(f"{key}={value}" for key, value in args.items())
    if prompt := entry.recipe.get("prompt"):
        yield "Prompt", prompt


def _size_and_health_facts(summary: KeySummary, unit: str) -> Iterator[tuple[str, str]]:
    stored = summary.stored
    count = text.count(len(stored.index["rows"]), "text" if stored.stream.kind == "texts" else unit)
    with_logvar = " with its log-variance" if summary.logvar else ""
    yield "A row", f"{stored.spec.dtype} {list(stored.spec.shape)}"
    yield "Size", f"{text.size(summary.nbytes)}{with_logvar}, for {count}"
    if health := summary.health:
        dimensions = text.count(health.dimensions, "dimension")
        yield "Sampled", text.count(health.sampled_rows, "row")
        yield "Dead", f"{health.dead:,} of {dimensions}"
        yield "Effective rank", f"{health.effective_rank:,.1f}"
        if health.collapsed is not None:
            yield "Collapsed", f"{health.collapsed:,} of {dimensions}"
        yield "Outliers", text.some_episodes(health.outliers, unit) if health.outliers else "none"


def _plot_figure(plot: TrajectoryPlot, unit: str) -> Html:
    """Draw each trajectory as SVG, both raw and smoothed, over the background points."""
    all_points = np.concatenate([plot.background, *plot.trajectories.values()])
    low, extent = all_points.min(0), np.ptp(all_points, axis=0)
    inner_size = np.array([_WIDTH, _HEIGHT]) - 2 * _MARGIN

    def to_svg(points: Array) -> list[list[float]]:
        fractions = np.where(extent > 0, (points - low) / np.where(extent > 0, extent, 1), 0.5)
        return list((_MARGIN + fractions * inner_size).round(1).tolist())

    # Each background point is a line of length zero, which the style sheet draws as a dot.
    dots = "".join(f"M{x} {y}h0" for x, y in to_svg(plot.background))
    marks = [tag("path", d=dots, class_="cloud")]
    legend: list[str] = []
    for (number, trajectory), colour in zip(plot.trajectories.items(), _COLOURS, strict=False):
        title = tag("title", f"{unit} {number}")
        smoothed = to_svg(_smooth(trajectory))
        for points, style in ((to_svg(trajectory), "raw"), (smoothed, None)):
            line = " ".join(f"{x},{y}" for x, y in points)
            marks.append(tag("polyline", title, points=line, stroke=colour, class_=style))
        marks.append(tag("circle", cx=smoothed[0][0], cy=smoothed[0][1], r=4, fill=colour))
        legend += [" ", tag("b", str(number), style=f"color:{colour}")]
    noun = f"{unit.title()}s" if len(plot.trajectories) > 1 else unit.title()
    explanation = ", raw and smoothed, with a dot at the start, among other rows"
    across, down = plot.explained
    variance = f". These two principal components hold {across:.0%} and {down:.0%} of the variance."
    caption = tag("figcaption", [noun, legend, explanation] if legend else "Rows", variance)
    svg = tag(
        "svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Trajectories"
    )
    return tag("figure", svg, caption)


def _smooth(trajectory: Array) -> Array:
    times = np.linspace(0, 1, len(trajectory))
    weights = np.exp(-0.5 * ((times[:, None] - times) / _SMOOTHING) ** 2)
    return np.asarray(weights @ trajectory / weights.sum(1, keepdims=True))


def _preview_figure(preview: FramePreview, unit: str) -> Html:
    """Show a frame above its patches, which are stretched to the frame's aspect ratio."""
    episode, frame, image, patches = preview
    label = f"episode {episode}, frame {frame}" if unit == "episode" else f"{unit} {episode}"
    style = None if image is None else f"aspect-ratio:{image.shape[1]}/{image.shape[0]}"
    above = _image(image, alt=f"What the encoder saw of {label}")
    below = _image(patches, alt=f"The patches of {label}", class_="patches", style=style)
    return tag("figure", above, below, tag("figcaption", label.replace(", ", "\n")))


def _image(pixels: Array | None, **attributes: object) -> Html | None:
    """Embed uint8 RGB pixels as a PNG, if there are any. A large image is scaled down."""
    if pixels is None:
        return None
    image = Image.fromarray(pixels)
    image.thumbnail(_MAX_IMAGE_SIZE)
    png = io.BytesIO()
    image.save(png, "PNG")
    content = base64.b64encode(png.getvalue()).decode()
    return tag("img", src=f"data:image/png;base64,{content}", **attributes)


def _task_section(snapshot: Snapshot) -> Html | None:
    """List the most common task texts, each with the number of episodes that have it."""
    counts: Counter[str] = Counter()
    for position in range(len(snapshot.uids)):
        # An episode counts once for each of its tasks. A dict keeps ties in order, unlike a set.
        counts.update({task: 1 for _, task in snapshot.tasks(position)})
    facts = [
        (text.count(count, snapshot.manifest.unit), text.shorten(task, 500))
        for task, count in counts.most_common(_MAX_TASKS)
    ]
    if len(counts) > _MAX_TASKS:
        facts.append(("", f"and {len(counts) - _MAX_TASKS:,} more"))
    return tag("section", tag("h2", "Tasks"), _definitions(facts), id="tasks") if facts else None


def _definitions(facts: Iterable[tuple[str, str]]) -> Html:
    """Build a definition list from pairs of a label and a value."""
    return tag("dl", ([tag("dt", label), tag("dd", value, dir="auto")] for label, value in facts))
