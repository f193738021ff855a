import { execSync } from "node:child_process";
import { test as base, expect } from "@playwright/test";

const sh = (command: string) =>
  execSync(command, { cwd: `${process.env.SCRATCH}/shop`, encoding: "utf8" });

/** Opens the first address, and afterwards expects no error and no request to another site. */
const test = base.extend({
  page: async ({ page }, use) => {
    const baseURL = process.env.SBX_UI ?? "";
    const problems: string[] = [];
    page.on("pageerror", (error) => problems.push(error.message));
    page.on(
      "request",
      (it) => it.url().startsWith(new URL(baseURL).origin) || problems.push(it.url()),
    );
    await page.goto(baseURL);
    await use(page);
    expect(problems).toEqual([]);
  },
});

test("a failed, abandoned step is found by its output, and has an address", async ({ page }) => {
  await expect(page.getByRole("row", { name: /try\/1/ })).toContainText("ready");
  expect(page.url()).not.toContain("token");
  await page.getByRole("link", { name: "shop", exact: true }).click();
  await expect(page.locator(".row.event").filter({ hasText: "rollback" })).toHaveCount(1);
  await page.keyboard.press("/");
  await page.keyboard.type("19.5 != 12");
  await expect(page.locator("a.row")).toHaveCount(1);
  await page.locator("a.row").click();
  await page.reload();
  for (const text of ["apply the discount", "AssertionError", "TAX = 0.2", "exit 1", "abandoned"]) {
    await expect(page.locator(".step")).toContainText(text);
  }
  await page.getByRole("searchbox").fill("nothing says this");
  await expect(page.getByText("No step matches")).toBeVisible();
});

test("the timeline follows keys, pages and new steps", async ({ page }) => {
  await page.goto("/r/markup/timeline");
  await expect(page.locator("a.row")).toHaveCount(50);
  for (const key of ["j", "j", "ArrowUp"]) await page.keyboard.press(key);
  await expect(page.locator(".step h2")).toHaveText("filler 59");
  await page.getByRole("button", { name: "Show earlier steps" }).click();
  await expect(page.locator("a.row")).toHaveCount(61);
  sh("sbx -C ../markup commit --allow-empty -m 'just now'");
  await expect(page.locator("a.row").first()).toContainText("just now");
  await expect(page.locator(".step h2")).toHaveText("filler 59");
});

test("what a sandbox wrote stays text", async ({ page }) => {
  await page.goto("/r/markup/timeline?q=leak");
  await expect(page.locator(".step h2")).toHaveText('<h1 id="leak">message</h1>');
  await expect(page.locator(".output")).toHaveText("<img id=leak>");
  await expect(page.locator(".file .path")).toHaveText("<b id=leak>name");
  await expect(page.locator("#leak")).toHaveCount(0);
  await page.getByRole("link", { name: "Browse files" }).click();
  await page.getByRole("link", { name: "<b id=leak>name" }).click();
  await expect(page.locator(".code")).toHaveText("<img id=leak>");
});

test("changes and files are shown inside a VM's disk", async ({ page }) => {
  await page.goto("/r/vm/timeline");
  await expect(page.locator(".code.add")).toHaveText("new-name");
  await page.goto("/r/vm/files?rev=main~1");
  for (const name of ["disks/", "root", "etc/", "hostname"]) {
    await page.getByRole("link", { name, exact: true }).click();
  }
  await expect(page.locator(".code")).toHaveText("old-name");
});

test("two forks are side by side, and storage has a chart", async ({ page }) => {
  await page.goto("/r/shop/compare?a=try/1");
  await page.getByLabel("Right").selectOption("try/2");
  await expect(page.locator(".split tr").filter({ hasText: "(1 + TAX - discount)" })).toContainText(
    "(1 + TAX), 2",
  );
  await page.getByRole("link", { name: "storage" }).click();
  await expect(page.getByRole("img", { name: /commits added .* KiB/ })).toBeVisible();
  await expect(page.getByRole("row", { name: /try\/2/ })).toBeVisible();
});

test("a tag, a fork and a rollback are previewed, done and undone", async ({ page }) => {
  await page.goto("/r/shop/timeline?q=Start+of");
  const state = () => sh("sbx tag -q; sbx branch -q; sbx show -q; cat cart.py; ls -d ../shop*/*");
  const before = state();
  const [dialog, button] = [
    page.getByRole("dialog"),
    (name: string) => page.getByRole("button", { name, exact: true }),
  ];
  for (const [verb, preview, effect] of [
    ["Tag", "kept for good", "golden"],
    ["Fork", "Makes the workspace", /shop-\w+\/1/],
    ["Roll back", "README.md", /sum\(prices\)\n/],
  ] as const) {
    await button(`${verb}…`).click();
    await expect(dialog).toContainText(preview);
    if (verb === "Tag") await dialog.getByLabel("Name").fill("golden");
    expect(state()).toBe(before);
    await button(verb).press("Enter");
    await expect(button("Undo")).toBeVisible();
    expect(state()).toMatch(effect);
    await button("Undo").click();
    await expect(page.getByText("Undone.")).toBeVisible();
    expect(state()).toBe(before);
  }
  await button("Tag…").click();
  await dialog.getByLabel("Name").fill("v1.1");
  await button("Tag").click();
  await expect(dialog.getByRole("alert")).toContainText("already exists");
});

test("a narrow, dark window shows one pane at a time", async ({ page }) => {
  await page.setViewportSize({ width: 380, height: 700 });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.goto("/r/shop/timeline");
  await page.locator("a.row").first().click();
  await expect(page.locator(".side")).toBeHidden();
  await expect(page.locator("body")).toHaveCSS("background-color", "rgb(15, 17, 23)");
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(380);
  await page.getByRole("button", { name: "Timeline" }).click();
  await expect(page.locator(".side")).toBeVisible();
});

test("a wrong address or a missing secret says what is wrong", async ({ page }) => {
  await page.goto("/r/absent/timeline");
  await expect(page.getByRole("alert")).toContainText('no repo "absent"');
  await page.evaluate(() => localStorage.clear());
  await page.goto("/");
  await expect(page.getByRole("alert")).toContainText("needs the secret");
});
