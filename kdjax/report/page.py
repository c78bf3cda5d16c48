"""The report: one HTML file, with no script and nothing to fetch."""

from importlib import resources

from kdjax.report import class_tables, curves, heat_map, settings
from kdjax.report.markup import Html, join, tag
from kdjax.report.record import Record

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<title>kdjax sweep</title>"
)
_SECTIONS = (curves.section, heat_map.section, class_tables.accuracy, class_tables.trust)


def render(record: Record) -> str:
    style = resources.files("kdjax.report").joinpath("style.css").read_text(encoding="utf-8")
    versions = ", ".join(f"{name} {number}" for name, number in settings.versions().items())
    body = tag(
        "body",
        _summary(record),
        *(tag("section", section(record)) for section in _SECTIONS),
        tag("footer", versions),
    )
    head = tag("head", _HEAD, tag("style", Html(style)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _summary(record: Record) -> Html:
    plan, diverged = record.plan, record.table["diverged"].sum()
    facts = {
        "Runs": f"{len(plan.runs):,}" + (f", of which {diverged:,} diverged" if diverged else ""),
        "Settings": f"{len(plan.settings):,}",
        "Classes": f"{len(plan.classes):,}",
        "Teachers": ", ".join(plan.teacher_names) or "none",
    }
    if record.best is None:
        facts["No student"] = str(record.fault)
    else:
        best = plan.runs[record.best]
        names = [*plan.point(best), *([] if best.split is None else ["split"]), "seed"]
        run = record.table.iloc[record.best]
        facts["Saved student"] = ", ".join(f"{name} = {run[name]}" for name in names)
        facts[f"Its {record.score}"] = f"{run[record.score]:.4f}"
    entries = (join([tag("dt", name), tag("dd", fact)]) for name, fact in facts.items())
    return tag("header", tag("h1", "kdjax sweep"), tag("dl", *entries))
