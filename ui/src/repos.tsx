// The first view: each repo, with its workspaces and sandboxes.

import { ALL, call } from "./api";
import { type Child, h } from "./dom";
import { count, href, short } from "./format";
import { empty, load, table, type View } from "./parts";

async function cards(): Promise<Child> {
  const all = { count: ALL };
  const [{ repos }, { workspaces }, { vms }] = await Promise.all([
    call("repos", all),
    call("workspaces", all),
    call("sandboxes", all),
  ]);
  if (!repos.length) {
    return empty(
      "No repos yet",
      "In a project, run ",
      <code>sbx hook install claude</code>,
      " or ",
      <code>sbx init</code>,
      ". It will show up here.",
    );
  }
  const sandboxes = new Map(vms.map((vm) => [vm.workspace.dir, vm]));
  const card = (repo: (typeof repos)[number]) => {
    const rows = workspaces
      .filter((it) => it.repo === repo.name)
      .map((it) => {
        const sandbox = sandboxes.get(it.dir);
        const state = it.missing ? "missing" : (sandbox?.state ?? "ready");
        const style = { running: "good", crashed: "bad", missing: "bad" }[state] ?? "";
        return [
          <span class="path">{it.dir}</span>,
          [it.kind, sandbox?.image && ` · ${sandbox.image}`],
          it.branch && <span class="badge branch">{it.branch}</span>,
          it.head && (
            <a href={href(repo.name, "timeline", { step: it.head })}>
              <code>{short(it.head)}</code>
            </a>
          ),
          <span class={`badge ${style}`}>{state}</span>,
        ];
      });
    return (
      <section class="card">
        <header>
          <h2>
            <a href={href(repo.name, "timeline")} data-key={repo.name}>
              {repo.name}
            </a>
          </h2>
          <span class="muted">
            {count(repo.branches, "branch", "branches")} · {count(repo.tags, "tag")}
          </span>
        </header>
        {rows.length ? (
          table(["Workspace", "Kind", "Branch", "At", "State"], rows)
        ) : (
          <p class="muted">No workspace.</p>
        )}
      </section>
    );
  };
  return [<h1>Repos</h1>, repos.map(card)];
}

export function repos(): View {
  const node = <div class="page repos" />;
  const show = () => void load(node, cards);
  return { node, show, refresh: show };
}
