// Bundles codemirror.js into dist/codemirror.js. The bundle ends with the licence of every package that it includes.
import { appendFileSync, readFileSync } from "node:fs";

import { build } from "esbuild";

const outfile = "dist/codemirror.js";
const { metafile } = await build({
  entryPoints: ["codemirror.js"],
  outfile,
  bundle: true,
  format: "esm",
  minify: true,
  metafile: true,
});
const packageDirectories = Object.keys(metafile.inputs).flatMap(
  (path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? [],
);
const licences = new Set(packageDirectories.map((directory) => readFileSync(`${directory}/LICENSE`, "utf8")));
appendFileSync(outfile, `/*!\n${[...licences].join("\n")}*/\n`);
