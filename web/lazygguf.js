// Draws what the nodes say. It is state of a workflow, kept by messages.js, and never of a node
// or a widget, so nothing of it is saved, and a tab switch or an undo loses none.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { drawCallouts } from "./callouts.js";
import { followRuns, messagesByNode } from "./messages.js";
import { addReport, drawReports } from "./reports.js";

// No event tells of all that moves or changes a node in both renderers, so each frame looks.
function draw() {
  requestAnimationFrame(draw);
  if (!app.canvas?.graph) return;
  const messages = messagesByNode();
  drawReports(messages);
  drawCallouts(messages);
}

app.registerExtension({
  name: "lazygguf",

  nodeCreated: addReport,

  async setup() {
    const href = new URL("lazygguf.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    followRuns();
    draw();
    for (const detail of await (await api.fetchApi("/lazygguf/startup_warnings")).json()) {
      app.extensionManager.toast.add({ severity: "warn", summary: "lazygguf", detail });
    }
  },
});
