// The branch graph: a small drawing for each row of the timeline.

import type { Moment } from "./api";
import { h } from "./dom";

const HEIGHT = 54;
const MAX_LANES = 7;

/** A line that is on its way down to a commit. */
type Lane = { to: string; isFaint: boolean } | null;

const x = (lane: number) => 12 + 14 * Math.min(lane, MAX_LANES - 1);
const colour = (lane: number, isFaint: boolean) => (isFaint ? "faint" : `lane${lane % 4}`);

function curve(from: number, top: number, to: number, bottom: number, style: string): HTMLElement {
  const middle = (top + bottom) / 2;
  return (
    <path
      class={style}
      d={`M${x(from)} ${top}C${x(from)} ${middle} ${x(to)} ${middle} ${x(to)} ${bottom}`}
    />
  );
}

/** `moments` are newest first. Unless they are `joined`, as in a search, they get no lines. */
export function graph(moments: Moment[], joined: boolean): HTMLElement[] {
  const lanes: Lane[] = [];
  const free = () => (lanes.includes(null) ? lanes.indexOf(null) : lanes.push(null) - 1);
  const middle = HEIGHT / 2;
  const rows = moments.map(({ commit, failed, kind }) => {
    const awaited = lanes.findIndex((lane) => lane?.to === commit?.id && lane?.isFaint === false);
    const anyAwaited =
      awaited >= 0 ? awaited : lanes.findIndex((lane) => lane && lane.to === commit?.id);
    const own = !commit ? 0 : anyAwaited >= 0 ? anyAwaited : free();
    const shapes = lanes.flatMap((lane, at) => {
      if (!lane) return [];
      const ends = lane.to === commit?.id;
      if (ends) lanes[at] = null;
      return curve(at, 0, ends ? own : at, ends ? middle : HEIGHT, colour(at, lane.isFaint));
    });
    if (!commit)
      return [
        ...shapes,
        <rect class="event" x={x(0) - 4} y={middle - 4} width="8" height="8" rx="2" />,
      ];
    const isFaint = commit.abandoned || kind === "save";
    for (const [nth, to] of (joined ? commit.parents : []).entries()) {
      const lane = nth === 0 ? own : free();
      lanes[lane] = { to, isFaint };
      shapes.push(curve(own, middle, lane, HEIGHT, colour(lane, isFaint)));
    }
    return [
      ...shapes,
      <circle class={failed ? "bad" : colour(own, isFaint)} cx={x(own)} cy={middle} r="4.5" />,
    ];
  });
  const width = x(Math.max(0, lanes.length - 1)) + 10;
  return rows.map((shapes) => (
    <svg class="graph" width={width} height={HEIGHT} aria-hidden="true">
      {shapes}
    </svg>
  ));
}
