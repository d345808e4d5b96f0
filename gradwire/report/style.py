"""The report's style sheet."""

HUES = 7

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --ink: #1b2230; --quiet: #5d6778; --rule: #e1e4ea;
  --accent: #1f62d0; --note: #fdf4dc;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #12161d; --card: #1b212b; --ink: #e6eaf1; --quiet: #9ba6b8; --rule: #2e3745;
    --accent: #74a9ff; --note: #352e19;
  }
}
* { box-sizing: border-box; }
body {
  margin: 0 auto; max-width: 1120px; padding: 32px 20px 56px; overflow-wrap: anywhere;
  background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
}
h1 { margin: 0 0 16px; font-size: 28px; line-height: 1.25; }
h2 { margin: 36px 0 12px; font-size: 19px; }
figure, dl, dd { margin: 0; }
figcaption { font-weight: 600; }
.quiet, dt, th { color: var(--quiet); font-size: 13px; font-weight: 400; }
.note { margin: 0 0 10px; padding: 10px 16px; border-radius: 8px; background: var(--note); }
.card {
  padding: 14px 16px; border: 1px solid var(--rule); border-radius: 10px; background: var(--card);
  break-inside: avoid;
}
.tiles, .charts, .stack, .panels { display: grid; gap: 12px; }
.tiles { margin-top: 16px; grid-template-columns: repeat(auto-fit, minmax(200px, 1fr)); }
.tiles dd { color: var(--accent); font-size: 34px; font-weight: 650; line-height: 1.2; }
.charts { grid-template-columns: repeat(auto-fit, minmax(min(100%, 380px), 1fr)); }
.stack { grid-template-columns: minmax(0, 1fr); }
.pairs { columns: 300px; column-gap: 36px; }
.pairs div {
  display: flex; justify-content: space-between; align-items: baseline; gap: 16px;
  padding: 5px 0; border-bottom: 1px solid var(--rule); break-inside: avoid;
}
.pairs dt { flex: none; max-width: 65%; }
.pairs dd, td, th { text-align: right; font-variant-numeric: tabular-nums; }
.wide { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; white-space: nowrap; }
td, th { padding: 5px 10px; border-bottom: 1px solid var(--rule); }
th:first-child { padding-left: 0; text-align: left; white-space: normal; }
.panels { margin-top: 8px; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); }
.panels img { display: block; width: 100%; max-height: 420px; object-fit: contain; }
.panels img.small { image-rendering: pixelated; }
.pairs.single { columns: auto; }
.bars { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); }
.bars > div { padding: 6px 12px 6px 0; border-bottom: 1px solid var(--rule); }
.bars i { display: inline-block; height: 12px; margin-right: 8px; background: var(--accent); }
.bars i.predicted { opacity: 0.3; }
svg { display: block; width: 100%; max-width: 640px; margin: 8px auto 0; }
svg text { fill: var(--quiet); font-size: 11px; }
svg circle { fill: var(--accent); }
svg .grid { stroke: var(--rule); }
svg polyline { fill: none; stroke: var(--accent); stroke-width: 2; stroke-linejoin: round; }
svg .raw { stroke-width: 1; opacity: 0.25; }
.hue1 { --accent: #e07b00; } .hue2 { --accent: #009e73; } .hue3 { --accent: #cc62a3; }
.hue4 { --accent: #7d8590; } .hue5 { --accent: #d1242f; } .hue6 { --accent: #35b5d6; }
.dash1 polyline { stroke-dasharray: 6 4; } .dash2 polyline { stroke-dasharray: 2 3; }
.legend { display: flex; flex-wrap: wrap; justify-content: center; gap: 0 16px; font-size: 13px; }
.legend i {
  display: inline-block; width: 20px; margin: 0 6px 3px 0; border-top: 3px solid var(--accent);
}
.legend .dash1 i { border-top-style: dashed; } .legend .dash2 i { border-top-style: dotted; }
"""
