// tests/ui/main.rs runs this, with a store that sample.sh has filled and `sbx ui` serving it.

import { defineConfig } from "@playwright/test";

export default defineConfig({
  workers: 1,
  timeout: 180_000,
  expect: { timeout: 30_000 },
  reporter: "line",
  outputDir: `${process.env.SCRATCH}/results`,
  use: {
    baseURL: process.env.SBX_UI,
    launchOptions: {
      executablePath: process.env.CHROMIUM,
      args: ["--disable-background-networking"],
    },
  },
});
