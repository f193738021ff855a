// One step: its prompt, command, output and changes.

import { fork, rollBack, tag } from "./actions";
import { call, Failure } from "./api";
import { changes } from "./diff";
import { type Child, fill, h } from "./dom";
import { clock, day, href, plain, short, subject } from "./format";
import { badges, facts, failure, later, table } from "./parts";

/** These have a place of their own. */
const SHOWN = ["prompt", "command", "input", "turn", "duration_ms", "failed"];

function section(title: string, body: Child): Child {
  return (
    body && (
      <section>
        <h3>{title}</h3>
        {body}
      </section>
    )
  );
}

function indented(json: string): string {
  try {
    return JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json;
  }
}

async function output(repo: string, rev: string): Promise<Child> {
  try {
    const text = plain((await call("output", { repo, rev })).output);
    return section(
      "Output",
      text ? (
        <pre class="output" tabindex="0">
          {text}
        </pre>
      ) : (
        <p class="muted">It printed nothing.</p>
      ),
    );
  } catch (error) {
    return error instanceof Failure && error.kind === "not_found" ? null : failure(error);
  }
}

export async function step(
  repo: string,
  rev: string,
  known: { branch: string; abandoned: boolean },
): Promise<Child> {
  const found = (await call("log", { repo, rev, count: 1 })).commits[0];
  if (!found) return null;
  const commit = { ...found, abandoned: known.abandoned };
  const { prompt, command, input } = commit.metadata;
  const body = commit.message.split("\n").slice(1).join("\n").trim();
  const rest = Object.entries({ ...commit.metadata, ...commit.annotations }).filter(
    ([key]) => !SHOWN.includes(key),
  );
  const parents = commit.parents.map((id) => [
    "parent",
    <a href={href(repo, "timeline", { step: id })}>{short(id)}</a>,
  ]);
  const problem = <div />;
  const action = (name: string, act: () => Promise<void> | void) => {
    const run = () => Promise.resolve(act()).catch((error) => fill(problem, failure(error)));
    return (
      <button type="button" data-key={name} disabled={commit.thinned} onClick={run}>
        {name}
      </button>
    );
  };
  return [
    <header>
      <h2>{subject(commit.message)}</h2>
      <p class="meta">
        <code title={commit.id}>{short(commit.id)}</code>
        {[commit.author, `${day(commit.time)} ${clock(commit.time)}`, ...facts(commit)].map(
          (fact) => (
            <span>{fact}</span>
          ),
        )}
        {badges(commit)}
      </p>
      <div class="buttons">
        {action("Roll back…", () => rollBack(repo, commit, known.branch))}
        {action("Fork…", () => fork(repo, commit))}
        {action("Tag…", () => tag(repo, commit))}
        <a class="button" href={href(repo, "files", { rev: commit.id })}>
          Browse files
        </a>
      </div>
    </header>,
    problem,
    section("Prompt", prompt && <blockquote>{prompt}</blockquote>),
    command
      ? section("Command", <pre class="command">{command}</pre>)
      : section("Message", body && <pre>{body}</pre>),
    section(
      "Input",
      !command && input && (
        <pre class="output" tabindex="0">
          {indented(input)}
        </pre>
      ),
    ),
    await output(repo, commit.id),
    section(
      "Changes",
      later(async () => changes(await call("diff", { repo, rev: commit.id }), false)),
    ),
    section("Details", table(["Key", "Value"], [["id", commit.id], ...parents, ...rest])),
  ];
}
