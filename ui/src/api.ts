// The calls of server/src/ui/api.rs, with the fields of their replies that the views use.

export interface Commit {
  id: string;
  parents: string[];
  time: string;
  author: string;
  message: string;
  metadata: Record<string, string>;
  annotations: Record<string, string>;
  machine: string;
  branches: string[];
  tags: string[];
  thinned: boolean;
  abandoned: boolean;
}

export interface Entry {
  path: string;
  kind: string;
  size: number;
  mode: number;
  link_target: string;
}

export interface Change {
  path: string;
  kind: string;
  old: Entry | null;
  new: Entry | null;
  patch: string;
  lines_added: number;
  lines_removed: number;
  binary: boolean;
  changed_pages: number;
  total_pages: number;
  summarized_paths: number;
}

export interface Diff {
  changes: Change[];
  generated_count: number;
  truncated: boolean;
}

export interface RefUpdate {
  kind: string;
  name: string;
  old: string;
  new: string;
}

export interface Moment {
  time: string;
  kind: string;
  operation: number;
  branch: string;
  description: string;
  updates: RefUpdate[];
  commit: Commit | null;
  failed: boolean;
  changes: Change[];
  changed_count: number;
  generated_count: number;
}

export interface Workspace {
  dir: string;
  repo: string;
  branch: string;
  head: string;
  kind: string;
  missing: boolean;
}

export interface Usage {
  name: string;
  commits: number;
  logical_bytes: number;
  stored_bytes: number;
  exclusive_bytes: number;
}

export interface Point {
  time: string;
  commits: number;
  stored_bytes: number;
}

interface Replies {
  repos: { repos: { name: string; branches: number; tags: number }[] };
  workspaces: { workspaces: Workspace[] };
  sandboxes: { vms: { workspace: Workspace; state: string; image: string; ports: string[] }[] };
  branches: { refs: { name: string; id: string }[] };
  operations: { operations: { sequence: number; kind: string; updates: RefUpdate[] }[] };
  timeline: { entries: Moment[]; next_page_token: string };
  log: { commits: Commit[]; next_page_token: string };
  output: { output: string };
  files: { entries: Entry[]; next_page_token: string };
  file: { size: number; data: string };
  diff: Diff;
  growth: { points: Point[] };
  usage: { repos: (Usage & { branches: Usage[] })[] };
  tag: object;
  untag: object;
  fork: { forks: Workspace[] };
  unfork: object;
  rollback: { previous: string; changes: Change[]; truncated: boolean };
  undo: object;
}

type Texts = "repo" | "branch" | "dir" | "rev" | "old" | "path" | "name" | "to" | "grep" | "page";
type Params = Partial<Record<Texts, string> & { failed: boolean; dry_run: boolean; count: number }>;

/** The most that a list gives at once. */
export const ALL = 10_000;

export class Failure extends Error {
  constructor(
    readonly kind: string,
    message: string,
    readonly hint: string,
  ) {
    super(message);
  }
}

/** Moves the secret from the first address to this origin's storage, so that links work without it. */
export function takeSecret(): void {
  const secret = new URLSearchParams(location.hash.slice(1)).get("token");
  if (secret === null) return;
  localStorage.setItem("token", secret);
  history.replaceState(null, "", location.pathname + location.search);
}

export async function call<N extends keyof Replies>(name: N, params: Params): Promise<Replies[N]> {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` };
  const response = await fetch(`/api/${name}`, {
    method: "POST",
    headers,
    body: JSON.stringify(params),
  }).catch(() => {
    throw new Failure(
      "unavailable",
      "sbx does not answer",
      "start `sbx ui` again, and open the address that it prints",
    );
  });
  const reply = await response.json();
  if (!response.ok) throw new Failure(reply.error.kind, reply.error.message, reply.error.hint);
  return reply;
}
