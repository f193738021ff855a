// src/api.ts
var ALL = 1e4;
var Failure = class extends Error {
  constructor(kind, message, hint) {
    super(message);
    this.kind = kind;
    this.hint = hint;
  }
  kind;
  hint;
};
function takeSecret() {
  const secret = new URLSearchParams(location.hash.slice(1)).get("token");
  if (secret === null) return;
  localStorage.setItem("token", secret);
  history.replaceState(null, "", location.pathname + location.search);
}
async function call(name, params) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` };
  const response = await fetch(`/api/${name}`, {
    method: "POST",
    headers,
    body: JSON.stringify(params)
  }).catch(() => {
    throw new Failure(
      "unavailable",
      "sbx does not answer",
      "start `sbx ui` again, and open the address that it prints"
    );
  });
  const reply = await response.json();
  if (!response.ok) throw new Failure(reply.error.kind, reply.error.message, reply.error.hint);
  return reply;
}

// src/dom.ts
var SVG = /* @__PURE__ */ new Set(["svg", "path", "circle", "rect", "line", "text"]);
function nodes(children) {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    if (child === false || child === null || child === void 0) return [];
    const code2 = (mark) => `\\u{${mark.charCodeAt(0).toString(16)}}`;
    return child instanceof Node ? child : `${child}`.replace(/[\u202a-\u202e\u2066-\u2069]/g, code2);
  });
}
function h(tag2, attributes, ...children) {
  const element = SVG.has(tag2) ? document.createElementNS("http://www.w3.org/2000/svg", tag2) : document.createElement(tag2);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name.slice(2).toLowerCase(), value);
    else if (value !== void 0 && value !== false)
      element.setAttribute(name, value === true ? "" : `${value}`);
  }
  return fill(element, children);
}
function fill(element, ...children) {
  element.replaceChildren();
  for (const node of nodes(children)) element.append(node);
  return element;
}

// src/format.ts
var short = (id) => id.slice(0, 8);
var subject = (message) => message.split("\n", 1)[0] || "(no message)";
var clock = (time) => new Date(time).toLocaleTimeString([], { timeStyle: "short", hour12: false });
var day = (time) => new Date(time).toLocaleDateString([], { dateStyle: "medium" });
function count(number2, one, many = `${one}s`) {
  return `${number2.toLocaleString()} ${number2 === 1 ? one : many}`;
}
function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTP"[power - 1]}iB` : `${Math.round(bytes)} B`;
}
function duration(millis) {
  const seconds = Number(millis) / 1e3;
  if (!Number.isFinite(seconds)) return "";
  return seconds < 60 ? `${seconds.toFixed(1)}s` : `${Math.floor(seconds / 60)}m ${Math.floor(seconds % 60)}s`;
}
function plain(output2) {
  const lines = output2.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split(/\r*\n/);
  return lines.map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1)).join("\n");
}
function href(repo, view, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `/r/${encodeURIComponent(repo)}/${view}${search && `?${search}`}`;
}

// src/diff.tsx
var OPEN_FILES = 12;
var OPEN_LINES = 400;
function parse(patch) {
  const lines = [];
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
var number = (value) => /* @__PURE__ */ h("td", { class: "number" }, value);
var code = (line) => /* @__PURE__ */ h("td", { class: `code ${line?.kind ?? "none"}` }, line?.text);
function unified(lines) {
  return lines.map((line) => /* @__PURE__ */ h("tr", null, [number(line.old), number(line.new), code(line)]));
}
function sideBySide(lines) {
  const rows = [];
  let unpaired = 0;
  for (const line of lines) {
    const waiting = rows[unpaired];
    if (line.kind === "remove") rows.push([line, void 0]);
    else if (line.kind !== "add") unpaired = rows.push([line, line]);
    else if (!waiting) unpaired = rows.push([void 0, line]);
    else [waiting[1], unpaired] = [line, unpaired + 1];
  }
  return rows.map(([left, right]) => /* @__PURE__ */ h("tr", null, [number(left?.old), code(left), number(right?.new), code(right)]));
}
function amounts(change) {
  return [
    change.lines_added > 0 && /* @__PURE__ */ h("span", { class: "added" }, "+", change.lines_added),
    change.lines_removed > 0 && /* @__PURE__ */ h("span", { class: "removed" }, "−", change.lines_removed)
  ];
}
function kindOf(change) {
  const name = change.kind.replace("_", " ");
  return /* @__PURE__ */ h("span", { class: `kind ${change.kind}`, title: name }, name[0]?.toUpperCase());
}
function note(change) {
  const [old, now] = [change.old, change.new];
  if (change.summarized_paths) return `${count(change.summarized_paths, "path")} changed`;
  if (change.total_pages)
    return `${change.changed_pages.toLocaleString()} of ${count(change.total_pages, "page")} changed`;
  if (change.binary) return `binary, ${size(old?.size ?? 0)} → ${size(now?.size ?? 0)}`;
  if (old && now && old.mode !== now.mode)
    return `mode ${old.mode.toString(8)} → ${now.mode.toString(8)}`;
  return change.lines_added + change.lines_removed > 0 ? "too large to show here" : "";
}
function file(change, at, split) {
  const lines = parse(change.patch);
  const head = [kindOf(change), /* @__PURE__ */ h("span", { class: "path" }, change.path), amounts(change)];
  if (!lines.length)
    return /* @__PURE__ */ h("div", { class: "file" }, /* @__PURE__ */ h("div", { class: "head" }, head, /* @__PURE__ */ h("span", { class: "muted" }, note(change))));
  const draw = () => {
    if (details.childElementCount > 1) return;
    details.append(
      /* @__PURE__ */ h("table", { class: `lines ${split ? "split" : ""}` }, /* @__PURE__ */ h("tbody", null, (split ? sideBySide : unified)(lines)))
    );
  };
  const isOpen = at < OPEN_FILES && lines.length < OPEN_LINES;
  const details = /* @__PURE__ */ h("details", { class: "file", open: isOpen, onToggle: draw }, /* @__PURE__ */ h("summary", { class: "head" }, head));
  if (isOpen) draw();
  return details;
}
function changes(diff, split) {
  const isFile = (change) => (change.new ?? change.old)?.kind !== "directory";
  const files2 = diff.changes.filter((change) => isFile(change) || change.summarized_paths);
  const sorted = files2.toSorted((a, b) => Number(!a.patch) - Number(!b.patch));
  const shown = files2.length ? sorted : diff.changes;
  return [
    !shown.length && !diff.generated_count && /* @__PURE__ */ h("p", { class: "muted" }, "No file changed."),
    shown.map((change, at) => file(change, at, split)),
    diff.generated_count > 0 && /* @__PURE__ */ h("p", { class: "muted" }, count(diff.generated_count, "generated path"), " changed too."),
    diff.truncated && /* @__PURE__ */ h("p", { class: "muted" }, "More changed than fits here; ", /* @__PURE__ */ h("code", null, "sbx diff"), " lists it all.")
  ];
}

// src/parts.tsx
function navigate(url, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}
function empty(title, ...advice) {
  return /* @__PURE__ */ h("div", { class: "empty" }, /* @__PURE__ */ h("h2", null, title), /* @__PURE__ */ h("p", null, advice));
}
function failure(error) {
  const known = error instanceof Failure ? error : new Failure("failed", `${error}`, "");
  const withCode = (text) => text.split("`").map((part, at) => at % 2 ? /* @__PURE__ */ h("code", null, part) : part);
  return /* @__PURE__ */ h("div", { class: "failure", role: "alert" }, /* @__PURE__ */ h("strong", null, withCode(known.message)), known.hint && /* @__PURE__ */ h("p", null, withCode(known.hint)));
}
var latest = /* @__PURE__ */ new WeakMap();
async function load(box, make) {
  const made = make().catch(failure);
  latest.set(box, made);
  box.setAttribute("aria-busy", "true");
  const content = await made;
  if (latest.get(box) !== made) return;
  const focused = box.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  const scrolled = box.scrollTop;
  fill(box, content).removeAttribute("aria-busy");
  box.scrollTop = scrolled;
  if (focused)
    box.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}
function later(make) {
  const box = /* @__PURE__ */ h("div", null);
  void load(box, make);
  return box;
}
function badges(commit) {
  const { exit_code: code2, failed } = commit.metadata;
  const names = (all, kind) => [
    all.slice(0, 2).map((name) => /* @__PURE__ */ h("span", { class: `badge ${kind}` }, name)),
    all.length > 2 && /* @__PURE__ */ h("span", { class: `badge ${kind}` }, "+", all.length - 2)
  ];
  return [
    code2 && code2 !== "0" ? /* @__PURE__ */ h("span", { class: "badge bad" }, "exit ", code2) : failed === "true" && /* @__PURE__ */ h("span", { class: "badge bad" }, "failed"),
    commit.abandoned && /* @__PURE__ */ h("span", { class: "badge" }, "abandoned"),
    commit.thinned && /* @__PURE__ */ h("span", { class: "badge" }, "thinned"),
    names(commit.branches, "branch"),
    names(commit.tags, "tag")
  ];
}
function facts(commit) {
  const { turn, duration_ms } = commit.metadata;
  const merged = commit.parents.length > 1 && "merge";
  return [turn && `turn ${turn}`, merged, duration(duration_ms)].filter(
    (fact) => !!fact
  );
}
function table(heads, rows) {
  return /* @__PURE__ */ h("div", { class: "scroll" }, /* @__PURE__ */ h("table", { class: "list" }, /* @__PURE__ */ h("thead", null, /* @__PURE__ */ h("tr", null, heads.map((head) => /* @__PURE__ */ h("th", { scope: "col" }, head)))), /* @__PURE__ */ h("tbody", null, rows.map((row) => /* @__PURE__ */ h("tr", null, row.map((cell) => /* @__PURE__ */ h("td", null, cell)))))));
}

// src/files.tsx
var MAX_ENTRIES = 2e3;
var MAX_LINES = 1e4;
async function contents(repo, rev, entry) {
  if (entry.kind === "symlink")
    return empty("A symbolic link", "It leads to ", /* @__PURE__ */ h("code", null, entry.link_target));
  if (entry.kind !== "file") return empty(`A ${entry.kind.replace("_", " ")}`, size(entry.size));
  const { data } = await call("file", { repo, rev, path: entry.path });
  if (!data || data.includes("\0"))
    return empty(data ? "A binary file" : "An empty file", size(entry.size));
  const lines = data.replace(/\n$/, "").split("\n");
  const rows = lines.slice(0, MAX_LINES).map((line, at) => /* @__PURE__ */ h("tr", null, /* @__PURE__ */ h("td", { class: "number" }, at + 1), /* @__PURE__ */ h("td", { class: "code" }, line)));
  return [
    /* @__PURE__ */ h("div", { class: "file" }, /* @__PURE__ */ h("table", { class: "lines" }, /* @__PURE__ */ h("tbody", null, rows))),
    (lines.length > MAX_LINES || entry.size > 1 << 20) && /* @__PURE__ */ h("p", { class: "muted" }, "This is the start of ", size(entry.size), "; ", /* @__PURE__ */ h("code", null, "sbx cat"), " prints it all.")
  ];
}
async function listing(repo, rev, path) {
  const list = (path2) => call("files", { repo, rev, path: path2, count: MAX_ENTRIES });
  let reply = await list(path);
  const only = reply.entries[0];
  if (only?.path === path && only.kind === "image") {
    const unlessRaw = (error) => error instanceof Failure && error.kind !== "unavailable" ? reply : Promise.reject(error);
    reply = await list(`${path}/`).catch(unlessRaw);
  }
  const { entries, next_page_token } = reply;
  if (entries[0]?.path === path) return contents(repo, rev, entries[0]);
  if (!entries.length) return empty("An empty directory");
  const isDir = (entry) => entry.kind === "directory";
  const rows = entries.toSorted((a, b) => Number(isDir(b)) - Number(isDir(a))).map((entry) => [
    /* @__PURE__ */ h("a", { class: "path", href: href(repo, "files", { rev, path: entry.path }) }, entry.path.split("/").pop(), isDir(entry) && "/"),
    entry.kind.replace("_", " "),
    entry.mode.toString(8).padStart(4, "0"),
    !isDir(entry) && size(entry.size)
  ]);
  return [
    /* @__PURE__ */ h("div", { class: "card" }, table(["Name", "Kind", "Mode", "Size"], rows)),
    next_page_token && /* @__PURE__ */ h("p", { class: "muted" }, "There are more; ", /* @__PURE__ */ h("code", null, "sbx ls"), " lists them all.")
  ];
}
function revisions(label, branches, current2, choose) {
  const names = branches.includes(current2) ? branches : [current2, ...branches];
  const select = /* @__PURE__ */ h("select", { "aria-label": label, "data-key": label, onChange: () => choose(select.value) }, names.map((name) => /* @__PURE__ */ h("option", { value: name, selected: name === current2 }, name.length === 64 ? short(name) : name)));
  return select;
}
async function branchNames(repo) {
  const names = (await call("branches", { repo, count: ALL })).refs.map((ref) => ref.name);
  return names.toSorted((a, b) => Number(b === "main") - Number(a === "main"));
}
function files(repo) {
  const node = /* @__PURE__ */ h("div", { class: "page" });
  const draw = async (query) => {
    const branches = await branchNames(repo);
    const [rev, path] = [query.get("rev") ?? branches[0], query.get("path") ?? ""];
    if (!rev) return empty("No files yet", "This repo has no commit.");
    const names = path.split("/").filter(Boolean);
    const crumb = (name, depth) => /* @__PURE__ */ h("a", { href: href(repo, "files", { rev, path: names.slice(0, depth).join("/") }) }, name);
    return [
      /* @__PURE__ */ h("nav", { class: "bar", "aria-label": "Path" }, revisions(
        "Revision",
        branches,
        rev,
        (rev2) => navigate(href(repo, "files", { rev: rev2, path }))
      ), /* @__PURE__ */ h("span", { class: "path" }, crumb(repo, 0), names.map((name, at) => [" / ", crumb(name, at + 1)]))),
      await listing(repo, rev, path)
    ];
  };
  return { node, show: (query) => void load(node, () => draw(query)) };
}

// src/compare.tsx
var STEPS = 8;
async function ownSteps(repo, own, other) {
  const { commits, next_page_token } = await call("log", {
    repo,
    rev: `${other}..${own}`,
    count: STEPS
  });
  if (!commits.length) return /* @__PURE__ */ h("p", { class: "muted" }, "It has no step that the other lacks.");
  const item = commits.map((commit) => /* @__PURE__ */ h("li", null, /* @__PURE__ */ h("span", { class: "muted" }, clock(commit.time)), /* @__PURE__ */ h("a", { class: "clip", href: href(repo, "timeline", { step: commit.id }) }, subject(commit.message)), badges(commit)));
  return [/* @__PURE__ */ h("ol", { class: "own" }, item), next_page_token && /* @__PURE__ */ h("p", { class: "muted" }, "And earlier ones.")];
}
function compare(repo) {
  const node = /* @__PURE__ */ h("div", { class: "page wide" });
  let query = new URLSearchParams();
  const draw = async () => {
    const branches = await branchNames(repo);
    const a = query.get("a") ?? branches[0];
    const b = query.get("b") ?? branches.find((name) => name !== a);
    if (!a || !b)
      return empty(
        "Nothing to compare yet",
        "Make a fork from a step, or with ",
        /* @__PURE__ */ h("code", null, "sbx fork --to DIR"),
        "."
      );
    const side = (key, label, own, other) => /* @__PURE__ */ h("section", { class: "card" }, /* @__PURE__ */ h("header", null, revisions(
      label,
      branches,
      own,
      (rev) => navigate(href(repo, "compare", { a, b, [key]: rev }))
    )), later(() => ownSteps(repo, own, other)));
    return [
      /* @__PURE__ */ h("div", { class: "sides" }, side("a", "Left", a, b), side("b", "Right", b, a)),
      later(async () => changes(await call("diff", { repo, old: a, rev: b }), true))
    ];
  };
  return {
    node,
    show(params) {
      query = params;
      void load(node, draw);
    }
  };
}

// src/repos.tsx
async function cards() {
  const all = { count: ALL };
  const [{ repos: repos2 }, { workspaces: workspaces2 }, { vms }] = await Promise.all([
    call("repos", all),
    call("workspaces", all),
    call("sandboxes", all)
  ]);
  if (!repos2.length) {
    return empty(
      "No repos yet",
      "In a project, run ",
      /* @__PURE__ */ h("code", null, "sbx hook install claude"),
      " or ",
      /* @__PURE__ */ h("code", null, "sbx init"),
      ". It will show up here."
    );
  }
  const sandboxes = new Map(vms.map((vm) => [vm.workspace.dir, vm]));
  const card = (repo) => {
    const rows = workspaces2.filter((it) => it.repo === repo.name).map((it) => {
      const sandbox = sandboxes.get(it.dir);
      const state = it.missing ? "missing" : sandbox?.state ?? "ready";
      const style = { running: "good", crashed: "bad", missing: "bad" }[state] ?? "";
      return [
        /* @__PURE__ */ h("span", { class: "path" }, it.dir),
        [it.kind, sandbox?.image && ` · ${sandbox.image}`],
        it.branch && /* @__PURE__ */ h("span", { class: "badge branch" }, it.branch),
        it.head && /* @__PURE__ */ h("a", { href: href(repo.name, "timeline", { step: it.head }) }, /* @__PURE__ */ h("code", null, short(it.head))),
        /* @__PURE__ */ h("span", { class: `badge ${style}` }, state)
      ];
    });
    return /* @__PURE__ */ h("section", { class: "card" }, /* @__PURE__ */ h("header", null, /* @__PURE__ */ h("h2", null, /* @__PURE__ */ h("a", { href: href(repo.name, "timeline"), "data-key": repo.name }, repo.name)), /* @__PURE__ */ h("span", { class: "muted" }, count(repo.branches, "branch", "branches"), " · ", count(repo.tags, "tag"))), rows.length ? table(["Workspace", "Kind", "Branch", "At", "State"], rows) : /* @__PURE__ */ h("p", { class: "muted" }, "No workspace."));
  };
  return [/* @__PURE__ */ h("h1", null, "Repos"), repos2.map(card)];
}
function repos() {
  const node = /* @__PURE__ */ h("div", { class: "page repos" });
  const show = () => void load(node, cards);
  return { node, show, refresh: show };
}

// src/storage.tsx
var [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [900, 280, 76, 12, 28];
function chart(points) {
  const [first, last] = [points[0], points.at(-1)];
  if (!first || !last)
    return empty("Nothing is stored yet", "The chart starts with the first commit.");
  const [start, end] = [Date.parse(first.time), Date.parse(last.time)];
  const top = 2 ** Math.ceil(Math.log2(Math.max(4, last.stored_bytes)));
  const x2 = (time) => LEFT + (Date.parse(time) - start) / Math.max(1, end - start) * (WIDTH - LEFT - 20);
  const y = (bytes) => HEIGHT - BOTTOM - bytes / top * (HEIGHT - BOTTOM - TOP);
  const line = `M${LEFT} ${y(0)}${points.map((point) => `H${x2(point.time)}V${y(point.stored_bytes)}`).join("")}H${WIDTH}`;
  const rule = (bytes) => [
    /* @__PURE__ */ h("line", { x1: LEFT, x2: WIDTH, y1: y(bytes), y2: y(bytes) }),
    /* @__PURE__ */ h("text", { x: LEFT - 10, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes))
  ];
  const when = (point, at, anchor) => /* @__PURE__ */ h("text", { x: at, y: HEIGHT - 6, "text-anchor": anchor }, day(point.time), " ", clock(point.time));
  return /* @__PURE__ */ h(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": `${count(last.commits, "commit")} added ${size(last.stored_bytes)}`
    },
    [0, 1, 2, 3, 4].map((quarter) => rule(top * quarter / 4)),
    /* @__PURE__ */ h("path", { class: "area", d: `${line}V${y(0)}Z` }),
    /* @__PURE__ */ h("path", { class: "stroke", d: line }),
    when(first, LEFT, "start"),
    when(last, WIDTH, "end")
  );
}
async function usage(repo) {
  const own = (await call("usage", { repo })).repos[0];
  if (!own) return null;
  const figure = (value, name) => /* @__PURE__ */ h("div", { class: "card figure" }, /* @__PURE__ */ h("b", null, value), /* @__PURE__ */ h("span", { class: "muted" }, name));
  const rows = own.branches.map((it) => [
    it.name,
    it.commits.toLocaleString(),
    size(it.logical_bytes),
    size(it.stored_bytes),
    size(it.exclusive_bytes)
  ]);
  return [
    /* @__PURE__ */ h("div", { class: "figures" }, figure(own.commits.toLocaleString(), "commits"), figure(size(own.logical_bytes), "as full copies"), own.stored_bytes > 0 && figure(size(own.stored_bytes), "in the store now")),
    rows.length > 0 && /* @__PURE__ */ h("div", { class: "card" }, table(["Branch", "Commits", "As full copies", "Stored", "Only here"], rows))
  ];
}
function storage(repo) {
  const node = /* @__PURE__ */ h("div", { class: "page" });
  const draw = async () => [
    /* @__PURE__ */ h("section", { class: "card" }, /* @__PURE__ */ h("header", null, /* @__PURE__ */ h("h2", null, "Storage over time"), /* @__PURE__ */ h("span", { class: "muted" }, "what commits added, before any was freed")), later(async () => chart((await call("growth", { repo })).points))),
    later(() => usage(repo))
  ];
  return { node, show: () => void load(node, draw) };
}

// src/graph.tsx
var HEIGHT2 = 54;
var MAX_LANES = 7;
var x = (lane) => 12 + 14 * Math.min(lane, MAX_LANES - 1);
var colour = (lane, isFaint) => isFaint ? "faint" : `lane${lane % 4}`;
function curve(from, top, to, bottom, style) {
  const middle = (top + bottom) / 2;
  return /* @__PURE__ */ h(
    "path",
    {
      class: style,
      d: `M${x(from)} ${top}C${x(from)} ${middle} ${x(to)} ${middle} ${x(to)} ${bottom}`
    }
  );
}
function graph(moments, joined) {
  const lanes = [];
  const free = () => lanes.includes(null) ? lanes.indexOf(null) : lanes.push(null) - 1;
  const middle = HEIGHT2 / 2;
  const rows = moments.map(({ commit, failed, kind }) => {
    const awaited = lanes.findIndex((lane) => lane?.to === commit?.id && lane?.isFaint === false);
    const anyAwaited = awaited >= 0 ? awaited : lanes.findIndex((lane) => lane && lane.to === commit?.id);
    const own = !commit ? 0 : anyAwaited >= 0 ? anyAwaited : free();
    const shapes = lanes.flatMap((lane, at) => {
      if (!lane) return [];
      const ends = lane.to === commit?.id;
      if (ends) lanes[at] = null;
      return curve(at, 0, ends ? own : at, ends ? middle : HEIGHT2, colour(at, lane.isFaint));
    });
    if (!commit)
      return [
        ...shapes,
        /* @__PURE__ */ h("rect", { class: "event", x: x(0) - 4, y: middle - 4, width: "8", height: "8", rx: "2" })
      ];
    const isFaint = commit.abandoned || kind === "save";
    for (const [nth, to] of (joined ? commit.parents : []).entries()) {
      const lane = nth === 0 ? own : free();
      lanes[lane] = { to, isFaint };
      shapes.push(curve(own, middle, lane, HEIGHT2, colour(lane, isFaint)));
    }
    return [
      ...shapes,
      /* @__PURE__ */ h("circle", { class: failed ? "bad" : colour(own, isFaint), cx: x(own), cy: middle, r: "4.5" })
    ];
  });
  const width = x(Math.max(0, lanes.length - 1)) + 10;
  return rows.map((shapes) => /* @__PURE__ */ h("svg", { class: "graph", width, height: HEIGHT2, "aria-hidden": "true" }, shapes));
}

// src/actions.tsx
function announce({ message, undo }) {
  const close = /* @__PURE__ */ h("button", { type: "button", onClick: () => toast.remove() }, "Dismiss");
  const takeBack = () => undo().then(
    () => fill(toast, "Undone.", close),
    (error) => fill(toast, failure(error), close)
  );
  const button = /* @__PURE__ */ h("button", { type: "button", class: "primary", onClick: takeBack }, "Undo");
  const toast = /* @__PURE__ */ h("div", { class: "toast", role: "status" }, /* @__PURE__ */ h("span", null, message), button, close);
  document.querySelector(".toast")?.remove();
  document.body.append(toast);
}
function ask(title, verb, commit, body, act) {
  const problem = /* @__PURE__ */ h("div", null);
  const confirm = /* @__PURE__ */ h("button", { type: "submit", class: "primary" }, verb);
  const submit = async (event2) => {
    event2.preventDefault();
    confirm.toggleAttribute("disabled", true);
    await act().then(
      (done) => {
        dialog.close();
        announce(done);
      },
      (error) => fill(problem, failure(error))
    );
    confirm.toggleAttribute("disabled", false);
  };
  const dialog = /* @__PURE__ */ h("dialog", { "aria-label": title, onClose: () => dialog.remove() }, /* @__PURE__ */ h("form", { onSubmit: submit }, /* @__PURE__ */ h("h2", null, title), /* @__PURE__ */ h("p", { class: "muted clip" }, /* @__PURE__ */ h("code", null, short(commit.id)), " ", subject(commit.message)), body, problem, /* @__PURE__ */ h("footer", null, /* @__PURE__ */ h("button", { type: "button", onClick: () => dialog.close() }, "Cancel"), confirm)));
  document.body.append(dialog);
  dialog.showModal();
}
var field = (name, control) => h("label", null, name, control);
var textBox = (value) => /* @__PURE__ */ h("input", { required: true, spellcheck: "false", value });
async function workspaces(repo) {
  return (await call("workspaces", { repo, count: ALL })).workspaces.filter((it) => !it.missing);
}
function tag(repo, commit) {
  const input = textBox("");
  const body = [field("Name", input), /* @__PURE__ */ h("p", { class: "muted" }, "A tagged step is kept for good.")];
  ask("Tag this step", "Tag", commit, body, async () => {
    const name = input.value;
    await call("tag", { repo, rev: commit.id, name });
    return {
      message: `Tagged ${short(commit.id)} as ${name}.`,
      undo: () => call("untag", { repo, name })
    };
  });
}
async function fork(repo, commit) {
  const source = (await workspaces(repo).catch(() => []))[0];
  const input = textBox(source ? `${source.dir}-${short(commit.id)}` : "");
  const preview = /* @__PURE__ */ h("p", { class: "muted" });
  const describe = () => {
    const to = input.value.replace(/\/+$/, "");
    fill(
      preview,
      "Makes the workspace ",
      /* @__PURE__ */ h("code", null, to, "/1"),
      " on the branch ",
      /* @__PURE__ */ h("code", null, to.split("/").pop(), "/1"),
      ". Nothing else changes."
    );
  };
  input.addEventListener("input", describe);
  describe();
  ask("Fork from this step", "Fork", commit, [field("Directory", input), preview], async () => {
    const { forks } = await call("fork", {
      repo,
      dir: source?.dir,
      rev: commit.id,
      to: input.value
    });
    const dir = forks[0]?.dir;
    return { message: `Forked to ${dir}.`, undo: () => call("unfork", { dir }) };
  });
}
async function rollBack(repo, commit, branch) {
  const [spaces, { refs }] = await Promise.all([
    workspaces(repo),
    call("branches", { repo, count: ALL })
  ]);
  const idle = refs.filter(({ name }) => !spaces.some((it) => it.branch === name));
  const targets = [
    ...spaces.map((it) => ({
      label: `${it.dir} (${it.branch || "no branch"})`,
      branch: it.branch,
      dir: it.dir
    })),
    ...idle.map(({ name }) => ({ label: `the branch ${name}`, branch: name, dir: "" }))
  ];
  const preview = /* @__PURE__ */ h("div", { class: "preview" });
  const options = targets.map((it) => /* @__PURE__ */ h("option", { selected: it.branch === branch }, it.label));
  const select = /* @__PURE__ */ h("select", { onChange: () => void look() }, options);
  const params = () => {
    const target = targets[select.selectedIndex];
    return { repo, dir: target?.dir, branch: target?.branch, rev: commit.id };
  };
  let previewed;
  const look = () => {
    const dry = call("rollback", { ...params(), dry_run: true });
    previewed = dry.then(
      ({ previous }) => params().branch ? previous : "",
      () => ""
    );
    return load(preview, async () => {
      const { changes: changes2, truncated } = await dry;
      return [
        /* @__PURE__ */ h("p", null, truncated && "Over ", count(changes2.length, "path"), " would change. Unsaved work is saved first."),
        /* @__PURE__ */ h("ul", null, changes2.map((change) => /* @__PURE__ */ h("li", null, kindOf(change), " ", change.path)))
      ];
    });
  };
  void look();
  ask(
    "Roll back to this step",
    "Roll back",
    commit,
    [field("What goes back", select), preview],
    async () => {
      const { rev, ...where } = params();
      const before = (await call("operations", { repo, count: 1 })).operations[0]?.sequence ?? 0;
      await call("rollback", { ...where, rev, old: await previewed });
      const { operations } = await call("operations", { repo, count: 100 });
      const own = operations.findLast((it) => it.kind === "rollback" && it.sequence > before);
      const undo = async () => own && call("undo", { ...where, name: `${own.sequence}` });
      return { message: `Rolled back to ${short(rev)}.`, undo };
    }
  );
}

// src/step.tsx
var SHOWN = ["prompt", "command", "input", "turn", "duration_ms", "failed"];
function section(title, body) {
  return body && /* @__PURE__ */ h("section", null, /* @__PURE__ */ h("h3", null, title), body);
}
function indented(json) {
  try {
    return JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json;
  }
}
async function output(repo, rev) {
  try {
    const text = plain((await call("output", { repo, rev })).output);
    return section(
      "Output",
      text ? /* @__PURE__ */ h("pre", { class: "output", tabindex: "0" }, text) : /* @__PURE__ */ h("p", { class: "muted" }, "It printed nothing.")
    );
  } catch (error) {
    return error instanceof Failure && error.kind === "not_found" ? null : failure(error);
  }
}
async function step(repo, rev, known) {
  const found = (await call("log", { repo, rev, count: 1 })).commits[0];
  if (!found) return null;
  const commit = { ...found, abandoned: known.abandoned };
  const { prompt, command, input } = commit.metadata;
  const body = commit.message.split("\n").slice(1).join("\n").trim();
  const rest = Object.entries({ ...commit.metadata, ...commit.annotations }).filter(
    ([key]) => !SHOWN.includes(key)
  );
  const parents = commit.parents.map((id) => [
    "parent",
    /* @__PURE__ */ h("a", { href: href(repo, "timeline", { step: id }) }, short(id))
  ]);
  const problem = /* @__PURE__ */ h("div", null);
  const action = (name, act) => {
    const run = () => Promise.resolve(act()).catch((error) => fill(problem, failure(error)));
    return /* @__PURE__ */ h("button", { type: "button", "data-key": name, disabled: commit.thinned, onClick: run }, name);
  };
  return [
    /* @__PURE__ */ h("header", null, /* @__PURE__ */ h("h2", null, subject(commit.message)), /* @__PURE__ */ h("p", { class: "meta" }, /* @__PURE__ */ h("code", { title: commit.id }, short(commit.id)), [commit.author, `${day(commit.time)} ${clock(commit.time)}`, ...facts(commit)].map(
      (fact) => /* @__PURE__ */ h("span", null, fact)
    ), badges(commit)), /* @__PURE__ */ h("div", { class: "buttons" }, action("Roll back…", () => rollBack(repo, commit, known.branch)), action("Fork…", () => fork(repo, commit)), action("Tag…", () => tag(repo, commit)), /* @__PURE__ */ h("a", { class: "button", href: href(repo, "files", { rev: commit.id }) }, "Browse files"))),
    problem,
    section("Prompt", prompt && /* @__PURE__ */ h("blockquote", null, prompt)),
    command ? section("Command", /* @__PURE__ */ h("pre", { class: "command" }, command)) : section("Message", body && /* @__PURE__ */ h("pre", null, body)),
    section(
      "Input",
      !command && input && /* @__PURE__ */ h("pre", { class: "output", tabindex: "0" }, indented(input))
    ),
    await output(repo, commit.id),
    section(
      "Changes",
      later(async () => changes(await call("diff", { repo, rev: commit.id }), false))
    ),
    section("Details", table(["Key", "Value"], [["id", commit.id], ...parents, ...rest]))
  ];
}

// src/timeline.tsx
var PAGE = 50;
function summary(moment) {
  const first = moment.changes[0];
  return [
    first && /* @__PURE__ */ h("span", { class: "clip" }, first.path),
    first && amounts(first),
    moment.changed_count > 1 && /* @__PURE__ */ h("span", null, "and ", count(moment.changed_count - 1, "more", "more")),
    moment.generated_count > 0 && /* @__PURE__ */ h("span", null, "+", moment.generated_count.toLocaleString(), " generated")
  ];
}
function event(moment) {
  const branches = moment.updates.filter((update) => update.kind === "branch");
  const from = moment.kind === "rollback" && branches[0]?.old;
  return /* @__PURE__ */ h("span", { class: "text" }, /* @__PURE__ */ h("span", { class: "title" }, /* @__PURE__ */ h("span", { class: "clip" }, /* @__PURE__ */ h("b", null, moment.kind), " ", moment.description)), /* @__PURE__ */ h("span", { class: "sub" }, /* @__PURE__ */ h("span", null, clock(moment.time)), /* @__PURE__ */ h("span", { class: "clip" }, branches.map((update) => update.name).join(", "), from && `, from ${short(from)}`)));
}
function timeline(repo) {
  let query = { q: "", failed: "", step: "" };
  let moments;
  let next = "";
  let typing = 0;
  const url = (changes2) => href(repo, "timeline", { ...query, ...changes2 });
  const searchLater = () => {
    clearTimeout(typing);
    typing = window.setTimeout(
      () => node.isConnected && navigate(url({ q: search.value }), true),
      250
    );
  };
  const search = /* @__PURE__ */ h(
    "input",
    {
      type: "search",
      "aria-label": "Search",
      placeholder: "Search prompts, commands and output",
      onInput: searchLater
    }
  );
  const failed = /* @__PURE__ */ h(
    "input",
    {
      type: "checkbox",
      onChange: () => navigate(url({ failed: failed.checked ? "1" : "" }), true)
    }
  );
  const [list, detail] = [/* @__PURE__ */ h("div", { class: "moments" }), /* @__PURE__ */ h("article", { class: "step" })];
  const back = /* @__PURE__ */ h("button", { type: "button", class: "back", onClick: () => navigate(url({ step: "" })) }, "← Timeline");
  const node = /* @__PURE__ */ h("div", { class: "timeline" }, /* @__PURE__ */ h("div", { class: "side" }, /* @__PURE__ */ h("div", { class: "filters" }, search, h("label", null, failed, "Failed")), list), /* @__PURE__ */ h("div", { class: "main" }, back, detail));
  const chosen = () => query.step || moments?.find((moment) => moment.commit)?.commit?.id || "";
  function mark() {
    for (const row of list.querySelectorAll("a.row")) {
      row.setAttribute("aria-current", `${row.dataset.key === chosen()}`);
    }
  }
  function rows(all) {
    const isFiltered = !!(query.q || query.failed);
    if (!all.length && isFiltered)
      return empty("No step matches", "Abandoned steps were searched too.");
    if (!all.length)
      return empty(
        "No steps yet",
        "Run ",
        /* @__PURE__ */ h("code", null, "sbx hook install claude"),
        " or ",
        /* @__PURE__ */ h("code", null, "sbx exec -- CMD"),
        " in the workspace."
      );
    const drawings = graph(all, !isFiltered);
    const items = all.map((moment, at) => {
      const { commit } = moment;
      const startsDay = day(moment.time) !== day(all[at - 1]?.time ?? (/* @__PURE__ */ new Date()).toISOString());
      const style = `row ${commit?.abandoned ? "abandoned" : ""}`;
      return /* @__PURE__ */ h("li", null, startsDay && /* @__PURE__ */ h("div", { class: "day" }, day(moment.time)), commit ? /* @__PURE__ */ h("a", { class: style, href: url({ step: commit.id }), "data-key": commit.id }, drawings[at], /* @__PURE__ */ h("span", { class: "text" }, /* @__PURE__ */ h("span", { class: "title" }, /* @__PURE__ */ h("span", { class: "clip" }, subject(commit.message)), badges(commit)), /* @__PURE__ */ h("span", { class: "sub" }, [clock(moment.time), ...facts(commit)].map((fact) => /* @__PURE__ */ h("span", null, fact)), summary(moment)))) : /* @__PURE__ */ h("div", { class: "row event" }, drawings[at], event(moment)));
    });
    return [
      /* @__PURE__ */ h("ol", null, items),
      next && /* @__PURE__ */ h("button", { type: "button", class: "more", "data-key": "more", onClick: () => void read(next, PAGE) }, "Show earlier steps")
    ];
  }
  let shown = "";
  function showStep() {
    const id = chosen();
    const moment = moments?.find((it) => it.commit?.id === id);
    const state = JSON.stringify([id, moment?.commit]);
    mark();
    if (state === shown) return;
    shown = state;
    const known = { branch: moment?.branch ?? "", abandoned: moment?.commit?.abandoned ?? false };
    void load(detail, async () => id && step(repo, id, known));
  }
  let reads = 0;
  let wanted = PAGE;
  async function read(page, count2) {
    const own = ++reads;
    wanted = count2 + (page ? moments?.length ?? 0 : 0);
    await load(list, async () => {
      const reply = await call("timeline", {
        repo,
        grep: query.q,
        failed: !!query.failed,
        page,
        count: count2
      });
      if (own !== reads) return null;
      moments = [...page ? moments ?? [] : [], ...reply.entries];
      next = reply.next_page_token;
      return rows(moments);
    });
    showStep();
  }
  function onKey(event2) {
    const { key, target, ctrlKey, metaKey, altKey } = event2;
    if (!node.isConnected) {
      document.removeEventListener("keydown", onKey);
      return;
    }
    if (ctrlKey || metaKey || altKey || target.closest("input[type=search], dialog"))
      return;
    const arrows = list.contains(target) ? { ArrowDown: 1, ArrowUp: -1 } : {};
    const move = { j: 1, k: -1, ...arrows }[key];
    const links = [...list.querySelectorAll("a.row")];
    const to = move && links[links.findIndex((link) => link.dataset.key === chosen()) + move];
    if (key === "/") search.focus();
    else if (to) {
      to.focus();
      navigate(to.href, true);
    } else return;
    event2.preventDefault();
  }
  document.addEventListener("keydown", onKey);
  return {
    node,
    show(params) {
      const before = query;
      query = {
        q: params.get("q") ?? "",
        failed: params.get("failed") ?? "",
        step: params.get("step") ?? ""
      };
      if (document.activeElement !== search) search.value = query.q;
      failed.checked = !!query.failed;
      node.classList.toggle("has-step", !!query.step);
      if (!moments || before.q !== query.q || before.failed !== query.failed) void read("", PAGE);
      else showStep();
    },
    refresh: () => void read("", wanted)
  };
}

// src/app.tsx
var POLL_MILLIS = 1e3;
var VIEWS = /* @__PURE__ */ new Map([
  ["timeline", timeline],
  ["files", files],
  ["compare", compare],
  ["storage", storage]
]);
var [place, main] = [/* @__PURE__ */ h("nav", { "aria-label": "Views" }), /* @__PURE__ */ h("main", null)];
var live = /* @__PURE__ */ h("span", { class: "live", role: "status" });
var current;
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
function open(path) {
  const [, repo = "", name = ""] = /^\/r\/([^/]+)\/([^/]+)$/.exec(path)?.map(decoded) ?? [];
  const tab = (to) => /* @__PURE__ */ h("a", { class: "tab", href: href(repo, to), "aria-current": to === name && "page" }, to);
  fill(place, repo && [/* @__PURE__ */ h("b", { class: "clip" }, repo), [...VIEWS.keys()].map(tab)]);
  document.title = repo ? `${repo} · ${name} · sbx` : "sbx";
  const lost = { node: empty("No such page", /* @__PURE__ */ h("a", { href: "/" }, "See all repos")), show() {
  } };
  return { repo, view: path === "/" ? repos() : VIEWS.get(name)?.(repo) ?? lost };
}
function route() {
  const hasSecret = !!location.hash;
  takeSecret();
  if (current?.path !== location.pathname || hasSecret) {
    current = { path: location.pathname, ...open(location.pathname) };
    fill(main, current.view.node);
  }
  current.view.show(new URLSearchParams(location.search));
}
function followLink(event2) {
  const link = event2.target.closest("a");
  if (!link || event2.ctrlKey || event2.metaKey || event2.shiftKey || event2.altKey) return;
  event2.preventDefault();
  navigate(link.href);
}
var newest;
async function poll() {
  if (!document.hidden && !main.querySelector("[aria-busy]")) {
    const reply = await call("operations", { repo: current?.repo, count: 1 }).catch(
      () => void 0
    );
    const sequence = reply && (reply.operations[0]?.sequence ?? 0);
    fill(live, reply ? "Live" : "Not connected").classList.toggle("on", !!reply);
    if (reply && sequence !== newest) current?.view.refresh?.();
    newest = sequence;
  }
  setTimeout(poll, POLL_MILLIS);
}
var brand = /* @__PURE__ */ h("a", { class: "brand", href: "/" }, /* @__PURE__ */ h("img", { src: "/icon.svg", alt: "" }), "sbx");
fill(document.body, /* @__PURE__ */ h("header", { class: "top" }, [brand, place, live]), main);
document.addEventListener("click", followLink);
addEventListener("popstate", route);
route();
setTimeout(poll, POLL_MILLIS);
