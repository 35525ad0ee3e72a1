"""What the charts share. Each draws its own background, so that it is legible on a light or a dark page."""

from xml.sax.saxutils import escape

_STYLE = """
text { font: 11px Helvetica, Arial, 'DejaVu Sans', sans-serif; fill: #1f2328 }
.title { font-size: 13px; font-weight: bold } .strong { font-weight: bold }
.page { fill: #ffffff; stroke: #d0d7de } .range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117; stroke: #30363d } .range { stroke: #e6edf3 }
}
"""
# From Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#999999", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")


def document(title: str, width: int, height: int, parts: list[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            f"<title>{escape(title)}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="page" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
