// Two forks side by side: the steps that each has alone, and how their files differ.

import { call } from "./api";
import { changes } from "./diff";
import { type Child, h } from "./dom";
import { branchNames, revisions } from "./files";
import { clock, href, subject } from "./format";
import { badges, empty, later, load, navigate, type View } from "./parts";

const STEPS = 8;

async function ownSteps(repo: string, own: string, other: string): Promise<Child> {
  const { commits, next_page_token } = await call("log", {
    repo,
    rev: `${other}..${own}`,
    count: STEPS,
  });
  if (!commits.length) return <p class="muted">It has no step that the other lacks.</p>;
  const item = commits.map((commit) => (
    <li>
      <span class="muted">{clock(commit.time)}</span>
      <a class="clip" href={href(repo, "timeline", { step: commit.id })}>
        {subject(commit.message)}
      </a>
      {badges(commit)}
    </li>
  ));
  return [<ol class="own">{item}</ol>, next_page_token && <p class="muted">And earlier ones.</p>];
}

export function compare(repo: string): View {
  const node = <div class="page wide" />;
  let query = new URLSearchParams();
  const draw = async () => {
    const branches = await branchNames(repo);
    const a = query.get("a") ?? branches[0];
    const b = query.get("b") ?? branches.find((name) => name !== a);
    if (!a || !b)
      return empty(
        "Nothing to compare yet",
        "Make a fork from a step, or with ",
        <code>sbx fork --to DIR</code>,
        ".",
      );
    const side = (key: "a" | "b", label: string, own: string, other: string) => (
      <section class="card">
        <header>
          {revisions(label, branches, own, (rev) =>
            navigate(href(repo, "compare", { a, b, [key]: rev })),
          )}
        </header>
        {later(() => ownSteps(repo, own, other))}
      </section>
    );
    return [
      <div class="sides">
        {side("a", "Left", a, b)}
        {side("b", "Right", b, a)}
      </div>,
      later(async () => changes(await call("diff", { repo, old: a, rev: b }), true)),
    ];
  };
  return {
    node,
    show(params) {
      query = params;
      void load(node, draw);
    },
  };
}
