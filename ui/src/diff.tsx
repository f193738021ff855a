// Changed files, in one column or side by side.

import type { Change, Diff } from "./api";
import { type Child, h } from "./dom";
import { count, size } from "./format";

/** Files past these start folded, and are drawn once they are opened. */
const OPEN_FILES = 12;
const OPEN_LINES = 400;

interface Line {
  kind: "add" | "remove" | "same" | "hunk";
  text: string;
  old?: number;
  new?: number;
}

function parse(patch: string): Line[] {
  const lines: Line[] = [];
  let [old, next] = [0, 0];
  for (const line of patch.split("\n")) {
    const [hunk, text] = [/^@@ -(\d+)\S* \+(\d+)/.exec(line), line.slice(1)];
    if (hunk) {
      [old, next] = [Number(hunk[1]), Number(hunk[2])];
      lines.push({ kind: "hunk", text: line });
    } else if (line.startsWith("diff ")) [old, next] = [0, 0];
    else if (old + next === 0) continue;
    else if (line[0] === "+") lines.push({ kind: "add", text, new: next++ });
    else if (line[0] === "-") lines.push({ kind: "remove", text, old: old++ });
    else if (line[0] === " ") lines.push({ kind: "same", text, old: old++, new: next++ });
  }
  return lines;
}

const number = (value?: number) => <td class="number">{value}</td>;
const code = (line?: Line) => <td class={`code ${line?.kind ?? "none"}`}>{line?.text}</td>;

function unified(lines: Line[]): Child {
  return lines.map((line) => <tr>{[number(line.old), number(line.new), code(line)]}</tr>);
}

function sideBySide(lines: Line[]): Child {
  const rows: [Line | undefined, Line | undefined][] = [];
  let unpaired = 0;
  for (const line of lines) {
    const waiting = rows[unpaired];
    if (line.kind === "remove") rows.push([line, undefined]);
    else if (line.kind !== "add") unpaired = rows.push([line, line]);
    else if (!waiting) unpaired = rows.push([undefined, line]);
    else [waiting[1], unpaired] = [line, unpaired + 1];
  }
  return rows.map(([left, right]) => (
    <tr>{[number(left?.old), code(left), number(right?.new), code(right)]}</tr>
  ));
}

export function amounts(change: Change): Child {
  return [
    change.lines_added > 0 && <span class="added">+{change.lines_added}</span>,
    change.lines_removed > 0 && <span class="removed">−{change.lines_removed}</span>,
  ];
}

export function kindOf(change: Change): HTMLElement {
  const name = change.kind.replace("_", " ");
  return (
    <span class={`kind ${change.kind}`} title={name}>
      {name[0]?.toUpperCase()}
    </span>
  );
}

function note(change: Change): string {
  const [old, now] = [change.old, change.new];
  if (change.summarized_paths) return `${count(change.summarized_paths, "path")} changed`;
  if (change.total_pages)
    return `${change.changed_pages.toLocaleString()} of ${count(change.total_pages, "page")} changed`;
  if (change.binary) return `binary, ${size(old?.size ?? 0)} → ${size(now?.size ?? 0)}`;
  if (old && now && old.mode !== now.mode)
    return `mode ${old.mode.toString(8)} → ${now.mode.toString(8)}`;
  return change.lines_added + change.lines_removed > 0 ? "too large to show here" : "";
}

function file(change: Change, at: number, split: boolean): HTMLElement {
  const lines = parse(change.patch);
  const head = [kindOf(change), <span class="path">{change.path}</span>, amounts(change)];
  if (!lines.length)
    return (
      <div class="file">
        <div class="head">
          {head}
          <span class="muted">{note(change)}</span>
        </div>
      </div>
    );
  const draw = () => {
    if (details.childElementCount > 1) return;
    details.append(
      <table class={`lines ${split ? "split" : ""}`}>
        <tbody>{(split ? sideBySide : unified)(lines)}</tbody>
      </table>,
    );
  };
  const isOpen = at < OPEN_FILES && lines.length < OPEN_LINES;
  const details = (
    <details class="file" open={isOpen} onToggle={draw}>
      <summary class="head">{head}</summary>
    </details>
  );
  if (isOpen) draw();
  return details;
}

export function changes(diff: Diff, split: boolean): Child {
  const isFile = (change: Change) => (change.new ?? change.old)?.kind !== "directory";
  const files = diff.changes.filter((change) => isFile(change) || change.summarized_paths);
  // A machine's memory and disks change in every step; the files inside them say what happened.
  const sorted = files.toSorted((a, b) => Number(!a.patch) - Number(!b.patch));
  const shown = files.length ? sorted : diff.changes;
  return [
    !shown.length && !diff.generated_count && <p class="muted">No file changed.</p>,
    shown.map((change, at) => file(change, at, split)),
    diff.generated_count > 0 && (
      <p class="muted">{count(diff.generated_count, "generated path")} changed too.</p>
    ),
    diff.truncated && (
      <p class="muted">
        More changed than fits here; <code>sbx diff</code> lists it all.
      </p>
    ),
  ];
}
