"""The page at /. It has no script and loads nothing."""

from html import escape

from raypool.supervisor.overview import Section, Stats, condition, sections

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1rem; margin: 1.75rem 0 .25rem }
p { margin: .25rem 0; opacity: .7; overflow-wrap: anywhere }
div { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #8884 }
th { font-weight: 400; opacity: .7 } td:not(:last-child), th { white-space: nowrap }
.healthy, .ready { color: light-dark(#137333, #6dd58c) }
.degraded, .draining, .starting, .waiting { color: light-dark(#9a5b00, #f2bb55) }
.down, .dead, .unresponsive { color: light-dark(#c5221f, #ff8a80) }
"""


def status_page(stats: Stats) -> str:
    state, name = condition(stats), escape(stats["name"])
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta http-equiv="refresh" content="3">'
        f'<link rel="icon" href="data:,"><title>raypool: {state}</title><style>{_STYLE}</style>'
        f'<h1>raypool is <span class="{state}">{state}</span></h1>'
        f"<p>{escape(stats['model'])}, in the pool &ldquo;{name}&rdquo;</p>"
        + "".join(map(_table, sections(stats)))
    )


def _table(section: Section) -> str:
    def cell(column: str, text: str) -> str:
        colour = f' class="{escape(text)}"' if column == "state" else ""
        return f"<td{colour}>{escape(text)}</td>"

    header = "".join(f"<th>{escape(column)}</th>" for column in section.header)
    rows = "".join(f"<tr>{''.join(map(cell, section.header, row))}</tr>" for row in section.rows)
    table = f"<div><table><tr>{header}</tr>{rows}</table></div>" if rows else "<p>Nothing yet.</p>"
    return f"<h2>{section.title}</h2>{table}"
