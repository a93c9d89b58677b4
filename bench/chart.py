"""The chart in docs/performance.md: our cost as a share of the peer's."""

# The title of a table, our row and the peer's row in it, and what to call the comparison.
ROWS = [
    ("Burst", "stream-supervisor", "openai SDK", "Library, burst"),
    ("Paced, TCP", "stream-supervisor", "openai SDK", "Library, paced"),
    ("Paced, TLS", "stream-supervisor", "openai SDK", "Library, paced over TLS"),
    ("20-event requests", "stream-supervisor", "openai SDK", "Library, short requests"),
    ("Daemon, paced", "socket", "LiteLLM proxy", "Socket, paced"),
    ("Daemon, paced", "HTTP door", "LiteLLM proxy", "HTTP door, paced"),
    ("Gateways, paced", "chat door", "TensorZero", "HTTP door, paced"),
    ("A one-token prompt", "streamsup ask, standalone", "llm", "ask, with no daemon"),
]
LEFT, WIDTH, STEP = 170, 480, 30


def draw(figures):
    height = STEP * len(ROWS) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="760" height="{height}" fill="#fff"/>',
        f'<text x="{LEFT}" y="20">Our cost (blue) as a share of the peer\'s (grey)</text>',
    ]
    for index, (title, ours, peer, name) in enumerate(ROWS):
        share, y = figures[title][ours] / figures[title][peer], 34 + STEP * index
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{WIDTH}" height="20" fill="#e1e4e8"/>',
            f'<rect x="{LEFT}" y="{y}" width="{WIDTH * share:.0f}" height="20" fill="#0969da"/>',
            f'<text x="{LEFT + WIDTH * share + 6:.0f}" y="{y + 15}">{share:.0%}</text>',
            f'<text x="{LEFT + WIDTH + 8}" y="{y + 15}">{peer}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])
