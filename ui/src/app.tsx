// The frame: addresses to views, and word of changes to the view that is shown.

import { call, takeSecret } from "./api";
import { compare } from "./compare";
import { fill, h } from "./dom";
import { files } from "./files";
import { href } from "./format";
import { empty, navigate, type View } from "./parts";
import { repos } from "./repos";
import { storage } from "./storage";
import { timeline } from "./timeline";

const POLL_MILLIS = 1000;
const VIEWS = new Map([
  ["timeline", timeline],
  ["files", files],
  ["compare", compare],
  ["storage", storage],
]);

const [place, main] = [<nav aria-label="Views" />, <main />];
const live = <span class="live" role="status" />;
let current: { path: string; repo: string; view: View } | undefined;

function decoded(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function open(path: string): { repo: string; view: View } {
  const [, repo = "", name = ""] = /^\/r\/([^/]+)\/([^/]+)$/.exec(path)?.map(decoded) ?? [];
  const tab = (to: string) => (
    <a class="tab" href={href(repo, to)} aria-current={to === name && "page"}>
      {to}
    </a>
  );
  fill(place, repo && [<b class="clip">{repo}</b>, [...VIEWS.keys()].map(tab)]);
  document.title = repo ? `${repo} · ${name} · sbx` : "sbx";
  const lost = { node: empty("No such page", <a href="/">See all repos</a>), show() {} };
  return { repo, view: path === "/" ? repos() : (VIEWS.get(name)?.(repo) ?? lost) };
}

function route(): void {
  const hasSecret = !!location.hash;
  takeSecret();
  if (current?.path !== location.pathname || hasSecret) {
    current = { path: location.pathname, ...open(location.pathname) };
    fill(main, current.view.node);
  }
  current.view.show(new URLSearchParams(location.search));
}

function followLink(event: MouseEvent): void {
  const link = (event.target as Element).closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  navigate(link.href);
}

let newest: number | undefined;

async function poll(): Promise<void> {
  if (!document.hidden && !main.querySelector("[aria-busy]")) {
    const reply = await call("operations", { repo: current?.repo, count: 1 }).catch(
      () => undefined,
    );
    const sequence = reply && (reply.operations[0]?.sequence ?? 0);
    fill(live, reply ? "Live" : "Not connected").classList.toggle("on", !!reply);
    if (reply && sequence !== newest) current?.view.refresh?.();
    newest = sequence;
  }
  setTimeout(poll, POLL_MILLIS);
}

const brand = (
  <a class="brand" href="/">
    <img src="/icon.svg" alt="" />
    sbx
  </a>
);
fill(document.body, <header class="top">{[brand, place, live]}</header>, main);
document.addEventListener("click", followLink);
addEventListener("popstate", route);
route();
setTimeout(poll, POLL_MILLIS);
