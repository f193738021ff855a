"""The headline rows as one SVG: sbx's bar above that of the peer which it is judged against."""

from html import escape

from .rows import Row

_WIDTH, _BARS_LEFT, _BARS_WIDTH = 820, 290, 380
_TOP, _ROW_HEIGHT, _BAR_HEIGHT = 64, 42, 14
_OURS, _THEIRS, _INK = "#1f6fd0", "#a9b1ba", "#24292f"


def draw(rows: list[Row], caption: str) -> str | None:
    """None if no charted row has a peer."""
    pairs = [(row, row.verdicts()[0].peer) for row in rows if row.charted and row.targets]
    compared = [(row, peer) for row, peer in pairs if peer]
    if not compared:
        return None
    height = _TOP + _ROW_HEIGHT * len(compared)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        f' height="{height}" font-family="sans-serif" font-size="12" fill="{_INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 24, "sbx beside its peers (shorter is better)", 'font-size="16"'),
        _text(16, 44, caption, 'opacity="0.7"'),
    ]
    for index, (row, peer) in enumerate(compared):
        y = _TOP + index * _ROW_HEIGHT
        longest = max(row.value, row.peers[peer]) or 1
        parts.append(_text(_BARS_LEFT - 12, y + _BAR_HEIGHT + 5, row.title, 'text-anchor="end"'))
        for name, value, colour in (("sbx", row.value, _OURS), (peer, row.peers[peer], _THEIRS)):
            width = max(1, round(_BARS_WIDTH * value / longest))
            size = f'width="{width}" height="{_BAR_HEIGHT}"'
            parts.append(f'<rect x="{_BARS_LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(_text(_BARS_LEFT + width + 6, y + 11, f"{name} {row.unit.show(value)}"))
            y += _BAR_HEIGHT + 2
    return "\n".join([*parts, "</svg>\n"])


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
