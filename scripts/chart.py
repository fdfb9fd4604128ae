"""Horizontal bars as SVG."""

WIDTH, LABELS, LONGEST, LINE = 640, 180, 390, 24


def bars(panels: dict[str, dict[str, float]]) -> str:
    """Each panel has a scale of its own from zero, and its first bar stands out."""
    parts, y = [], 0
    for title, values in panels.items():
        y += LINE + 8
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for index, (name, value) in enumerate(values.items()):
            y, length = y + LINE, round(LONGEST * value / max(values.values()))
            colour = "#9aa4ae" if index else "#1f6feb"
            parts.append(f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>')
            parts.append(f'<rect x="{LABELS}" y="{y - 14}" width="{length}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{LABELS + length + 6}" y="{y}">{value:.3g}</text>')
    size = f'width="{WIDTH}" height="{y + LINE}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
