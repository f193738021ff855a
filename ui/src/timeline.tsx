// A repo's timeline with its graph, beside the step that is chosen.

import { call, type Moment } from "./api";
import { amounts } from "./diff";
import { type Child, h } from "./dom";
import { clock, count, day, href, short, subject } from "./format";
import { graph } from "./graph";
import { badges, empty, facts, load, navigate, type View } from "./parts";
import { step } from "./step";

const PAGE = 50;

function summary(moment: Moment): Child {
  const first = moment.changes[0];
  return [
    first && <span class="clip">{first.path}</span>,
    first && amounts(first),
    moment.changed_count > 1 && <span>and {count(moment.changed_count - 1, "more", "more")}</span>,
    moment.generated_count > 0 && <span>+{moment.generated_count.toLocaleString()} generated</span>,
  ];
}

function event(moment: Moment): Child {
  const branches = moment.updates.filter((update) => update.kind === "branch");
  const from = moment.kind === "rollback" && branches[0]?.old;
  return (
    <span class="text">
      <span class="title">
        <span class="clip">
          <b>{moment.kind}</b> {moment.description}
        </span>
      </span>
      <span class="sub">
        <span>{clock(moment.time)}</span>
        <span class="clip">
          {branches.map((update) => update.name).join(", ")}
          {from && `, from ${short(from)}`}
        </span>
      </span>
    </span>
  );
}

export function timeline(repo: string): View {
  let query = { q: "", failed: "", step: "" };
  let moments: Moment[] | undefined;
  let next = "";
  let typing = 0;
  const url = (changes: Partial<typeof query>) => href(repo, "timeline", { ...query, ...changes });
  const searchLater = () => {
    clearTimeout(typing);
    typing = window.setTimeout(
      () => node.isConnected && navigate(url({ q: search.value }), true),
      250,
    );
  };
  const search = (
    <input
      type="search"
      aria-label="Search"
      placeholder="Search prompts, commands and output"
      onInput={searchLater}
    />
  ) as HTMLInputElement;
  const failed = (
    <input
      type="checkbox"
      onChange={() => navigate(url({ failed: failed.checked ? "1" : "" }), true)}
    />
  ) as HTMLInputElement;
  const [list, detail] = [<div class="moments" />, <article class="step" />];
  const back = (
    <button type="button" class="back" onClick={() => navigate(url({ step: "" }))}>
      ← Timeline
    </button>
  );
  const node = (
    <div class="timeline">
      <div class="side">
        <div class="filters">
          {search}
          {h("label", null, failed, "Failed")}
        </div>
        {list}
      </div>
      <div class="main">
        {back}
        {detail}
      </div>
    </div>
  );

  const chosen = () => query.step || moments?.find((moment) => moment.commit)?.commit?.id || "";

  function mark(): void {
    for (const row of list.querySelectorAll<HTMLAnchorElement>("a.row")) {
      row.setAttribute("aria-current", `${row.dataset.key === chosen()}`);
    }
  }

  function rows(all: Moment[]): Child {
    const isFiltered = !!(query.q || query.failed);
    if (!all.length && isFiltered)
      return empty("No step matches", "Abandoned steps were searched too.");
    if (!all.length)
      return empty(
        "No steps yet",
        "Run ",
        <code>sbx hook install claude</code>,
        " or ",
        <code>sbx exec -- CMD</code>,
        " in the workspace.",
      );
    const drawings = graph(all, !isFiltered);
    const items = all.map((moment, at) => {
      const { commit } = moment;
      const startsDay = day(moment.time) !== day(all[at - 1]?.time ?? new Date().toISOString());
      const style = `row ${commit?.abandoned ? "abandoned" : ""}`;
      return (
        <li>
          {startsDay && <div class="day">{day(moment.time)}</div>}
          {commit ? (
            <a class={style} href={url({ step: commit.id })} data-key={commit.id}>
              {drawings[at]}
              <span class="text">
                <span class="title">
                  <span class="clip">{subject(commit.message)}</span>
                  {badges(commit)}
                </span>
                <span class="sub">
                  {[clock(moment.time), ...facts(commit)].map((fact) => (
                    <span>{fact}</span>
                  ))}
                  {summary(moment)}
                </span>
              </span>
            </a>
          ) : (
            <div class="row event">
              {drawings[at]}
              {event(moment)}
            </div>
          )}
        </li>
      );
    });
    return [
      <ol>{items}</ol>,
      next && (
        <button type="button" class="more" data-key="more" onClick={() => void read(next, PAGE)}>
          Show earlier steps
        </button>
      ),
    ];
  }

  let shown = "";
  function showStep(): void {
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
  async function read(page: string, count: number): Promise<void> {
    const own = ++reads;
    wanted = count + (page ? (moments?.length ?? 0) : 0);
    await load(list, async () => {
      const reply = await call("timeline", {
        repo,
        grep: query.q,
        failed: !!query.failed,
        page,
        count,
      });
      if (own !== reads) return null;
      moments = [...(page ? (moments ?? []) : []), ...reply.entries];
      next = reply.next_page_token;
      return rows(moments);
    });
    showStep();
  }

  function onKey(event: Event): void {
    const { key, target, ctrlKey, metaKey, altKey } = event as KeyboardEvent;
    if (!node.isConnected) {
      document.removeEventListener("keydown", onKey);
      return;
    }
    if (ctrlKey || metaKey || altKey || (target as Element).closest("input[type=search], dialog"))
      return;
    const arrows = list.contains(target as Node) ? { ArrowDown: 1, ArrowUp: -1 } : {};
    const move = ({ j: 1, k: -1, ...arrows } as Record<string, number>)[key];
    const links = [...list.querySelectorAll<HTMLAnchorElement>("a.row")];
    const to = move && links[links.findIndex((link) => link.dataset.key === chosen()) + move];
    if (key === "/") search.focus();
    else if (to) {
      to.focus();
      navigate(to.href, true);
    } else return;
    event.preventDefault();
  }
  document.addEventListener("keydown", onKey);

  return {
    node,
    show(params) {
      const before = query;
      query = {
        q: params.get("q") ?? "",
        failed: params.get("failed") ?? "",
        step: params.get("step") ?? "",
      };
      if (document.activeElement !== search) search.value = query.q;
      failed.checked = !!query.failed;
      node.classList.toggle("has-step", !!query.step);
      if (!moments || before.q !== query.q || before.failed !== query.failed) void read("", PAGE);
      else showStep();
    },
    refresh: () => void read("", wanted),
  };
}
