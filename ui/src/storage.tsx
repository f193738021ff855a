// What a repo takes in the store, and how that came about.

import { call, type Point } from "./api";
import { type Child, h } from "./dom";
import { clock, count, day, size } from "./format";
import { empty, later, load, table, type View } from "./parts";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [900, 280, 76, 12, 28];

function chart(points: Point[]): Child {
  const [first, last] = [points[0], points.at(-1)];
  if (!first || !last)
    return empty("Nothing is stored yet", "The chart starts with the first commit.");
  const [start, end] = [Date.parse(first.time), Date.parse(last.time)];
  const top = 2 ** Math.ceil(Math.log2(Math.max(4, last.stored_bytes)));
  const x = (time: string) =>
    LEFT + ((Date.parse(time) - start) / Math.max(1, end - start)) * (WIDTH - LEFT - 20);
  const y = (bytes: number) => HEIGHT - BOTTOM - (bytes / top) * (HEIGHT - BOTTOM - TOP);
  const line = `M${LEFT} ${y(0)}${points.map((point) => `H${x(point.time)}V${y(point.stored_bytes)}`).join("")}H${WIDTH}`;
  const rule = (bytes: number) => [
    <line x1={LEFT} x2={WIDTH} y1={y(bytes)} y2={y(bytes)} />,
    <text x={LEFT - 10} y={y(bytes) + 4} text-anchor="end">
      {size(bytes)}
    </text>,
  ];
  const when = (point: Point, at: number, anchor: string) => (
    <text x={at} y={HEIGHT - 6} text-anchor={anchor}>
      {day(point.time)} {clock(point.time)}
    </text>
  );
  return (
    <svg
      class="chart"
      viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
      role="img"
      aria-label={`${count(last.commits, "commit")} added ${size(last.stored_bytes)}`}
    >
      {[0, 1, 2, 3, 4].map((quarter) => rule((top * quarter) / 4))}
      <path class="area" d={`${line}V${y(0)}Z`} />
      <path class="stroke" d={line} />
      {when(first, LEFT, "start")}
      {when(last, WIDTH, "end")}
    </svg>
  );
}

async function usage(repo: string): Promise<Child> {
  const own = (await call("usage", { repo })).repos[0];
  if (!own) return null;
  const figure = (value: string, name: string) => (
    <div class="card figure">
      <b>{value}</b>
      <span class="muted">{name}</span>
    </div>
  );
  const rows = own.branches.map((it) => [
    it.name,
    it.commits.toLocaleString(),
    size(it.logical_bytes),
    size(it.stored_bytes),
    size(it.exclusive_bytes),
  ]);
  return [
    <div class="figures">
      {figure(own.commits.toLocaleString(), "commits")}
      {figure(size(own.logical_bytes), "as full copies")}
      {own.stored_bytes > 0 && figure(size(own.stored_bytes), "in the store now")}
    </div>,
    rows.length > 0 && (
      <div class="card">
        {table(["Branch", "Commits", "As full copies", "Stored", "Only here"], rows)}
      </div>
    ),
  ];
}

export function storage(repo: string): View {
  const node = <div class="page" />;
  const draw = async () => [
    <section class="card">
      <header>
        <h2>Storage over time</h2>
        <span class="muted">what commits added, before any was freed</span>
      </header>
      {later(async () => chart((await call("growth", { repo })).points))}
    </section>,
    later(() => usage(repo)),
  ];
  return { node, show: () => void load(node, draw) };
}
