// Values as people read them, and the address of each view.

export const short = (id: string) => id.slice(0, 8);
export const subject = (message: string) => message.split("\n", 1)[0] || "(no message)";
export const clock = (time: string) =>
  new Date(time).toLocaleTimeString([], { timeStyle: "short", hour12: false });
export const day = (time: string) => new Date(time).toLocaleDateString([], { dateStyle: "medium" });

export function count(number: number, one: string, many = `${one}s`): string {
  return `${number.toLocaleString()} ${number === 1 ? one : many}`;
}

export function size(bytes: number): string {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power
    ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTP"[power - 1]}iB`
    : `${Math.round(bytes)} B`;
}

export function duration(millis: string | undefined): string {
  const seconds = Number(millis) / 1000;
  if (!Number.isFinite(seconds)) return "";
  return seconds < 60
    ? `${seconds.toFixed(1)}s`
    : `${Math.floor(seconds / 60)}m ${Math.floor(seconds % 60)}s`;
}

/** Without a terminal's colours, and with only the last state of a line that was redrawn. */
export function plain(output: string): string {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it removes.
  const lines = output.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split(/\r*\n/);
  return lines.map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1)).join("\n");
}

export function href(repo: string, view: string, query: Record<string, string> = {}): string {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `/r/${encodeURIComponent(repo)}/${view}${search && `?${search}`}`;
}
