// What the views share.

import { type Commit, Failure } from "./api";
import { type Child, fill, h } from "./dom";
import { duration } from "./format";

export interface View {
  node: HTMLElement;
  /** Follows the address's query. */
  show(query: URLSearchParams): void;
  /** The store has changed. */
  refresh?(): void;
}

export function navigate(url: string, replace = false): void {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

export function empty(title: string, ...advice: Child[]): HTMLElement {
  return (
    <div class="empty">
      <h2>{title}</h2>
      <p>{advice}</p>
    </div>
  );
}

export function failure(error: unknown): HTMLElement {
  const known = error instanceof Failure ? error : new Failure("failed", `${error}`, "");
  const withCode = (text: string) =>
    text.split("`").map((part, at) => (at % 2 ? <code>{part}</code> : part));
  return (
    <div class="failure" role="alert">
      <strong>{withCode(known.message)}</strong>
      {known.hint && <p>{withCode(known.hint)}</p>}
    </div>
  );
}

const latest = new WeakMap<HTMLElement, Promise<Child>>();

/** Fills `box` with what `make` gives, or with its failure. The newest load wins, and focus is kept. */
export async function load(box: HTMLElement, make: () => Promise<Child>): Promise<void> {
  const made = make().catch(failure);
  latest.set(box, made);
  box.setAttribute("aria-busy", "true");
  const content = await made;
  if (latest.get(box) !== made) return;
  const focused =
    box.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  const scrolled = box.scrollTop;
  fill(box, content).removeAttribute("aria-busy");
  box.scrollTop = scrolled;
  if (focused)
    box
      .querySelector<HTMLElement>(`[data-key="${CSS.escape(focused)}"]`)
      ?.focus({ preventScroll: true });
}

/** A box that fills itself. */
export function later(make: () => Promise<Child>): HTMLElement {
  const box = <div />;
  void load(box, make);
  return box;
}

export function badges(commit: Commit): Child {
  const { exit_code: code, failed } = commit.metadata;
  const names = (all: string[], kind: string) => [
    all.slice(0, 2).map((name) => <span class={`badge ${kind}`}>{name}</span>),
    all.length > 2 && <span class={`badge ${kind}`}>+{all.length - 2}</span>,
  ];
  return [
    code && code !== "0" ? (
      <span class="badge bad">exit {code}</span>
    ) : (
      failed === "true" && <span class="badge bad">failed</span>
    ),
    commit.abandoned && <span class="badge">abandoned</span>,
    commit.thinned && <span class="badge">thinned</span>,
    names(commit.branches, "branch"),
    names(commit.tags, "tag"),
  ];
}

export function facts(commit: Commit): string[] {
  const { turn, duration_ms } = commit.metadata;
  const merged = commit.parents.length > 1 && "merge";
  return [turn && `turn ${turn}`, merged, duration(duration_ms)].filter(
    (fact): fact is string => !!fact,
  );
}

export function table(heads: string[], rows: Child[][]): HTMLElement {
  return (
    <div class="scroll">
      <table class="list">
        <thead>
          <tr>
            {heads.map((head) => (
              <th scope="col">{head}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr>
              {row.map((cell) => (
                <td>{cell}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
