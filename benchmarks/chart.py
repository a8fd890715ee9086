"""The bar chart of docs/performance.md."""

_LEFT, _WIDTH, _ROW = 130, 440, 44
_BARS = (("merlin-loader", "#1f6feb"), ("best peer", "#afb8c1"))


def draw(rates: dict[str, tuple[float, float]]) -> str:
    """An SVG from each workload's rows a second: ours, and the best peer's."""
    scale, height = _WIDTH / max(map(max, rates.values())), _ROW * len(rates) + 44
    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(10, 22, "million rows/s")]
    for index, (name, colour) in enumerate(_BARS):
        parts += [
            _bar(_LEFT + 140 * index, 10, 14, colour),
            _text(_LEFT + 20 + 140 * index, 22, name),
        ]
    for row, (workload, (ours, peer)) in enumerate(rates.items()):
        top = 40 + row * _ROW
        parts.append(_text(10, top + 20, workload))
        labels = f"{ours / 1e6:.1f} ({ours / peer:.1f}x)", f"{peer / 1e6:.1f}"
        for index, rate in enumerate((ours, peer)):
            y = top + 16 * index
            parts.append(_bar(_LEFT, y, rate * scale, _BARS[index][1]))
            parts.append(_text(_LEFT + rate * scale + 6, y + 12, labels[index]))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}"'
    return "\n".join([head + ' font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="14" fill="{colour}"/>'


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y}">{text}</text>'
