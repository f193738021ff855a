// Tag, fork and roll back: each asks first, and can be undone.

import { ALL, type Commit, call, type Workspace } from "./api";
import { kindOf } from "./diff";
import { type Child, fill, h } from "./dom";
import { count, short, subject } from "./format";
import { failure, load } from "./parts";

interface Done {
  message: string;
  undo(): Promise<unknown>;
}

function announce({ message, undo }: Done): void {
  const close = (
    <button type="button" onClick={() => toast.remove()}>
      Dismiss
    </button>
  );
  const takeBack = () =>
    undo().then(
      () => fill(toast, "Undone.", close),
      (error) => fill(toast, failure(error), close),
    );
  const button = (
    <button type="button" class="primary" onClick={takeBack}>
      Undo
    </button>
  );
  const toast = (
    <div class="toast" role="status">
      <span>{message}</span>
      {button}
      {close}
    </div>
  );
  document.querySelector(".toast")?.remove();
  document.body.append(toast);
}

function ask(
  title: string,
  verb: string,
  commit: Commit,
  body: Child,
  act: () => Promise<Done>,
): void {
  const problem = <div />;
  const confirm = (
    <button type="submit" class="primary">
      {verb}
    </button>
  );
  const submit = async (event: Event) => {
    event.preventDefault();
    confirm.toggleAttribute("disabled", true);
    await act().then(
      (done) => {
        dialog.close();
        announce(done);
      },
      (error) => fill(problem, failure(error)),
    );
    confirm.toggleAttribute("disabled", false);
  };
  const dialog = (
    <dialog aria-label={title} onClose={() => dialog.remove()}>
      <form onSubmit={submit}>
        <h2>{title}</h2>
        <p class="muted clip">
          <code>{short(commit.id)}</code> {subject(commit.message)}
        </p>
        {body}
        {problem}
        <footer>
          <button type="button" onClick={() => dialog.close()}>
            Cancel
          </button>
          {confirm}
        </footer>
      </form>
    </dialog>
  ) as HTMLDialogElement;
  document.body.append(dialog);
  dialog.showModal();
}

const field = (name: string, control: HTMLElement) => h("label", null, name, control);
const textBox = (value: string) =>
  (<input required spellcheck="false" value={value} />) as HTMLInputElement;

async function workspaces(repo: string): Promise<Workspace[]> {
  return (await call("workspaces", { repo, count: ALL })).workspaces.filter((it) => !it.missing);
}

export function tag(repo: string, commit: Commit): void {
  const input = textBox("");
  const body = [field("Name", input), <p class="muted">A tagged step is kept for good.</p>];
  ask("Tag this step", "Tag", commit, body, async () => {
    const name = input.value;
    await call("tag", { repo, rev: commit.id, name });
    return {
      message: `Tagged ${short(commit.id)} as ${name}.`,
      undo: () => call("untag", { repo, name }),
    };
  });
}

export async function fork(repo: string, commit: Commit): Promise<void> {
  const source = (await workspaces(repo).catch(() => []))[0];
  const input = textBox(source ? `${source.dir}-${short(commit.id)}` : "");
  const preview = <p class="muted" />;
  const describe = () => {
    const to = input.value.replace(/\/+$/, "");
    fill(
      preview,
      "Makes the workspace ",
      <code>{to}/1</code>,
      " on the branch ",
      <code>{to.split("/").pop()}/1</code>,
      ". Nothing else changes.",
    );
  };
  input.addEventListener("input", describe);
  describe();
  ask("Fork from this step", "Fork", commit, [field("Directory", input), preview], async () => {
    const { forks } = await call("fork", {
      repo,
      dir: source?.dir,
      rev: commit.id,
      to: input.value,
    });
    const dir = forks[0]?.dir;
    return { message: `Forked to ${dir}.`, undo: () => call("unfork", { dir }) };
  });
}

export async function rollBack(repo: string, commit: Commit, branch: string): Promise<void> {
  const [spaces, { refs }] = await Promise.all([
    workspaces(repo),
    call("branches", { repo, count: ALL }),
  ]);
  const idle = refs.filter(({ name }) => !spaces.some((it) => it.branch === name));
  const targets = [
    ...spaces.map((it) => ({
      label: `${it.dir} (${it.branch || "no branch"})`,
      branch: it.branch,
      dir: it.dir,
    })),
    ...idle.map(({ name }) => ({ label: `the branch ${name}`, branch: name, dir: "" })),
  ];
  const preview = <div class="preview" />;
  const options = targets.map((it) => <option selected={it.branch === branch}>{it.label}</option>);
  const select = (<select onChange={() => void look()}>{options}</select>) as HTMLSelectElement;
  const params = () => {
    const target = targets[select.selectedIndex];
    return { repo, dir: target?.dir, branch: target?.branch, rev: commit.id };
  };
  // If the branch moves after the preview, the rollback is refused.
  let previewed: Promise<string>;
  const look = () => {
    const dry = call("rollback", { ...params(), dry_run: true });
    previewed = dry.then(
      ({ previous }) => (params().branch ? previous : ""),
      () => "",
    );
    return load(preview, async () => {
      const { changes, truncated } = await dry;
      return [
        <p>
          {truncated && "Over "}
          {count(changes.length, "path")} would change. Unsaved work is saved first.
        </p>,
        <ul>
          {changes.map((change) => (
            <li>
              {kindOf(change)} {change.path}
            </li>
          ))}
        </ul>,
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
    },
  );
}
