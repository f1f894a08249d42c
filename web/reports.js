// Draws reports in a box that the node has from its creation, so that no text changes its size.
import { app } from "../../scripts/app.js";
import { cacheFolderText, emptyCacheButton, readCacheFolder } from "./cache.js";
import { element } from "./elements.js";

const NO_FILE =
  "There is no GGUF file yet. Put one in models/diffusion_models or models/text_encoders, " +
  "and press R to refresh the list.";
const hasFiles = (node) => node.widgets[0].options.values?.length !== 0;

// For each node with a report: a new node's size, the least height of its box, the column at which
// wrapped lines go on, its text before a run, and what always follows that text.
const READERS = {
  InspectGGUF: {
    size: [640, 440],
    indent: 14,
    idle: (node) => (hasFiles(node) ? "Choose a file and press Run." : NO_FILE),
  },
  TokenizeGGUF: { size: [380, 440], idle: () => "Press Run to see the tokens." },
  SaveAsGGUF: { size: [380, 440], height: 140, idle: () => "Press Run to save." },
  SaveImatrixGGUF: { size: [380, 180], idle: () => "Press Run to save." },
  CLIPCacheGGUF: {
    size: [340, 200],
    height: 130,
    idle: () => "No encode yet",
    ending: cacheFolderText,
    controls() {
      readCacheFolder();
      return [emptyCacheButton()];
    },
  },
};

const boxes = new WeakMap();
let count = 0;

export const hasReport = (node) => boxes.has(node) && !node.flags.collapsed;

export function addReport(node) {
  const reader = READERS[node.comfyClass];
  if (!reader) return;
  const box = element("div", "lazygguf-text");
  box.style.setProperty("--indent", `${reader.indent ?? 0}ch`);
  // With these, Nodes 2.0 lets the wheel scroll the box once it has been clicked.
  box.tabIndex = 0;
  box.dataset.captureWheel = "true";
  const height = reader.height ?? 90;
  const inner = element("div", "", box, ...(reader.controls?.() ?? []));
  const outer = element("div", "lazygguf-report", inner);
  outer.style.minHeight = `${height - 20}px`;
  // Nodes 2.0 goes on showing the element of an earlier widget with the same node id and type,
  // as after an undo or in another tab.
  const widget = node.addDOMWidget("lazygguf_report", `lazygguf_report_${count++}`, outer, {
    serialize: false,
    hideInPanel: true,
    hideOnZoom: false,
    getMinHeight: () => height,
  });
  widget.serialize = false;
  // The properties panel of an older editor would give it the panel's width.
  Object.defineProperty(widget, "width", { get() {}, set() {} });
  boxes.set(node, { box, text: undefined });
  node.setSize([...reader.size]);
}

export function drawReports(messagesByNode) {
  for (const node of app.canvas.graph.nodes) {
    const drawn = boxes.get(node);
    if (!drawn) continue;
    const { idle, ending } = READERS[node.comfyClass];
    // A node in a subgraph has a report for each use of that subgraph.
    const reports = (messagesByNode.get(node) ?? []).map((said) => said.report || said.status);
    const report = reports.filter(Boolean).join("\n\n");
    const text = (report || idle(node)) + (ending?.() ?? "");
    if (text === drawn.text) continue;
    drawn.text = text;
    const lines = document.createDocumentFragment();
    for (const line of text.split("\n")) lines.append(element("div", "", line));
    drawn.box.replaceChildren(lines);
    drawn.box.classList.toggle("lazygguf-idle", !report && !ending);
    drawn.box.scrollTop = 0;
  }
}
