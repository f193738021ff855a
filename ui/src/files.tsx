// The files of any commit, those inside a VM's disks too.

import { ALL, call, type Entry, Failure } from "./api";
import { type Child, h } from "./dom";
import { href, short, size } from "./format";
import { empty, load, navigate, table, type View } from "./parts";

const MAX_ENTRIES = 2000;
const MAX_LINES = 10_000;

async function contents(repo: string, rev: string, entry: Entry): Promise<Child> {
  if (entry.kind === "symlink")
    return empty("A symbolic link", "It leads to ", <code>{entry.link_target}</code>);
  if (entry.kind !== "file") return empty(`A ${entry.kind.replace("_", " ")}`, size(entry.size));
  const { data } = await call("file", { repo, rev, path: entry.path });
  if (!data || data.includes("\0"))
    return empty(data ? "A binary file" : "An empty file", size(entry.size));
  const lines = data.replace(/\n$/, "").split("\n");
  const rows = lines.slice(0, MAX_LINES).map((line, at) => (
    <tr>
      <td class="number">{at + 1}</td>
      <td class="code">{line}</td>
    </tr>
  ));
  return [
    <div class="file">
      <table class="lines">
        <tbody>{rows}</tbody>
      </table>
    </div>,
    (lines.length > MAX_LINES || entry.size > 1 << 20) && (
      <p class="muted">
        This is the start of {size(entry.size)}; <code>sbx cat</code> prints it all.
      </p>
    ),
  ];
}

async function listing(repo: string, rev: string, path: string): Promise<Child> {
  const list = (path: string) => call("files", { repo, rev, path, count: MAX_ENTRIES });
  let reply = await list(path);
  const only = reply.entries[0];
  if (only?.path === path && only.kind === "image") {
    const unlessRaw = (error: unknown) =>
      error instanceof Failure && error.kind !== "unavailable" ? reply : Promise.reject(error);
    reply = await list(`${path}/`).catch(unlessRaw);
  }
  const { entries, next_page_token } = reply;
  if (entries[0]?.path === path) return contents(repo, rev, entries[0]);
  if (!entries.length) return empty("An empty directory");
  const isDir = (entry: Entry) => entry.kind === "directory";
  const rows = entries
    .toSorted((a, b) => Number(isDir(b)) - Number(isDir(a)))
    .map((entry) => [
      <a class="path" href={href(repo, "files", { rev, path: entry.path })}>
        {entry.path.split("/").pop()}
        {isDir(entry) && "/"}
      </a>,
      entry.kind.replace("_", " "),
      entry.mode.toString(8).padStart(4, "0"),
      !isDir(entry) && size(entry.size),
    ]);
  return [
    <div class="card">{table(["Name", "Kind", "Mode", "Size"], rows)}</div>,
    next_page_token && (
      <p class="muted">
        There are more; <code>sbx ls</code> lists them all.
      </p>
    ),
  ];
}

/** A choice among the branches, and `current` if that is something else. */
export function revisions(
  label: string,
  branches: string[],
  current: string,
  choose: (rev: string) => void,
): HTMLElement {
  const names = branches.includes(current) ? branches : [current, ...branches];
  const select = (
    <select aria-label={label} data-key={label} onChange={() => choose(select.value)}>
      {names.map((name) => (
        <option value={name} selected={name === current}>
          {name.length === 64 ? short(name) : name}
        </option>
      ))}
    </select>
  ) as HTMLSelectElement;
  return select;
}

/** With `main` first. */
export async function branchNames(repo: string): Promise<string[]> {
  const names = (await call("branches", { repo, count: ALL })).refs.map((ref) => ref.name);
  return names.toSorted((a, b) => Number(b === "main") - Number(a === "main"));
}

export function files(repo: string): View {
  const node = <div class="page" />;
  const draw = async (query: URLSearchParams) => {
    const branches = await branchNames(repo);
    const [rev, path] = [query.get("rev") ?? branches[0], query.get("path") ?? ""];
    if (!rev) return empty("No files yet", "This repo has no commit.");
    const names = path.split("/").filter(Boolean);
    const crumb = (name: string, depth: number) => (
      <a href={href(repo, "files", { rev, path: names.slice(0, depth).join("/") })}>{name}</a>
    );
    return [
      <nav class="bar" aria-label="Path">
        {revisions("Revision", branches, rev, (rev) =>
          navigate(href(repo, "files", { rev, path })),
        )}
        <span class="path">
          {crumb(repo, 0)}
          {names.map((name, at) => [" / ", crumb(name, at + 1)])}
        </span>
      </nav>,
      await listing(repo, rev, path),
    ];
  };
  return { node, show: (query) => void load(node, () => draw(query)) };
}
