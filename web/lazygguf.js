// Shows lazygguf's reports, warnings and errors on their nodes. comfyui/ui/editor.py sends them.
// They hold text from model files, so they only ever become `textContent`.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

// For each node that shows its text: the column at which its wrapped lines go on, and its size.
const READERS = {
  InspectGGUF: { indent: 14, size: [640, 440] },
  TokenizeGGUF: { indent: 0, size: [380, 440] },
  SaveAsGGUF: { indent: 0, size: [380, 380] },
  SaveImatrixGGUF: { indent: 0, size: [380, 180] },
};
const LOADER = /^((Dual|Triple|Quadruple)?CLIPLoaderGGUF|UnetLoaderGGUF(Advanced)?)$/;
const OPTIONS = { device: "default", mmproj: "auto", matmul: "exact" };
const WARNINGS = "lazygguf_warnings";
const REPORT = "lazygguf_report";

const STYLE = `
.lazygguf-text {
  box-sizing: border-box; width: 100%; height: 100%; padding: 6px; overflow: auto;
  font: 12px/16px monospace; white-space: pre-wrap; overflow-wrap: anywhere; user-select: text;
  color: var(--input-text); background: var(--comfy-input-bg); border-radius: 4px;
}
.lazygguf-text > div { min-height: 16px; padding-left: var(--indent); text-indent: calc(-1 * var(--indent)); }
.lazygguf-warnings { font-family: sans-serif; color: #ffe9b0; background: #5a4200; }
.lazygguf-error { color: #ffe0e0; background: #6b1d1d; }
`;

const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);

// Finds the node of an execution id.
// An id such as "4:7" is that of node 7 in the subgraph that node 4 stands for.
function nodeOf(executionId) {
  let node;
  let graph = app.rootGraph ?? app.graph;
  for (const id of String(executionId).split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  return node;
}

// Adds a widget that only shows text. It is neither saved in the workflow nor sent to the server.
function addTextWidget(node, name, getMinHeight) {
  const element = document.createElement("div");
  element.className = "lazygguf-text";
  const widget = node.addDOMWidget(name, name, element, { serialize: false, getMinHeight });
  widget.serialize = false;
  return widget;
}

function setLines(widget, lines) {
  const rows = document.createDocumentFragment();
  for (const line of lines) rows.appendChild(document.createElement("div")).textContent = line;
  widget.element.replaceChildren(rows);
}

function grow(node, least = [0, 0]) {
  const needed = node.computeSize();
  node.setSize([0, 1].map((axis) => Math.max(node.size[axis], needed[axis], least[axis])));
  node.setDirtyCanvas(true, true);
}

// Runs `after` once the node's own callback of this name has run.
function chain(node, name, after) {
  const own = node[name];
  node[name] = function (...values) {
    const result = own?.apply(this, values);
    after(...values);
    return result;
  };
}

// Reports.

function showReport(node, output) {
  const reader = READERS[node?.comfyClass];
  if (!reader || !output?.text) return;
  // A saved workflow keeps its layout until there is something to show.
  const isFirst = !widgetOf(node, REPORT);
  const widget = widgetOf(node, REPORT) ?? addTextWidget(node, REPORT, () => 120);
  widget.element.style.setProperty("--indent", `${reader.indent}ch`);
  setLines(widget, output.text.join("\n\n").split("\n"));
  if (isFirst) {
    grow(node, reader.size);
    app.canvas.bringToFront(node);
  }
}

// Warnings. A node grows by their height, and is saved and left as it was without them.

const warningHeights = new WeakMap();

function clearWarnings(node) {
  const widget = node && widgetOf(node, WARNINGS);
  if (!widget) return;
  node.removeWidget(widget);
  node.setSize([node.size[0], node.size[1] - warningHeights.get(node)]);
  warningHeights.set(node, 0);
  node.setDirtyCanvas(true, true);
}

function showWarnings(node, warnings) {
  clearWarnings(node);
  if (!warnings.length) return;
  if (!warningHeights.has(node)) {
    chain(node, "onSerialize", (saved) => {
      saved.size = [saved.size[0], saved.size[1] - warningHeights.get(node)];
    });
  }
  if (warnings.some((text) => text.includes("mmproj"))) showOptions(node);
  // The element has no size until it is drawn, so its lines are counted. Beyond 12, it scrolls.
  const perLine = (node.size[0] - 32) / 6.6;
  const lines = warnings.reduce((sum, text) => sum + Math.ceil((text.length + 3) / perLine), 0);
  const height = 16 * Math.min(lines, 12) + 32;
  const widget = addTextWidget(node, WARNINGS, () => height);
  widget.warnings = warnings;
  widget.options.getMaxHeight = () => height;
  widget.element.classList.add("lazygguf-warnings");
  widget.element.setAttribute("role", "alert");
  setLines(widget, warnings.map((text) => `⚠ ${text}`));
  warningHeights.set(node, height + 4);
  node.setSize([node.size[0], node.size[1] + height + 4]);
  app.canvas.bringToFront(node);
  node.setDirtyCanvas(true, true);
}

// Errors. The editor's own panel shows an error's message only after a click, far down in a report.

let failedNode;

function showError({ node_id, node_type, exception_type, exception_message }) {
  const node = nodeOf(node_id);
  if (node?.comfyClass !== node_type || !exception_type?.startsWith("lazygguf.errors.")) return;
  showWarnings(node, [exception_message.trim(), ...(widgetOf(node, WARNINGS)?.warnings ?? [])]);
  widgetOf(node, WARNINGS).element.classList.add("lazygguf-error");
  failedNode = node;
}

function clearError() {
  clearWarnings(failedNode);
  failedNode = undefined;
}

// The optional inputs. A loader that was saved before they were added has no room for their rows.

const optionsOf = (node) =>
  LOADER.test(node?.comfyClass) ? (node.widgets ?? []).filter(({ name }) => name in OPTIONS) : [];
const hiddenOptionsOf = (node) => optionsOf(node).filter((widget) => widget.hidden);

function hideOptionsWithoutRoom(node, saved) {
  const isLinked = (widget) =>
    node.inputs.some((input) => input.name === widget.name && input.link != null);
  for (const widget of optionsOf(node).reverse()) {
    const isUsed = widget.value !== OPTIONS[widget.name] || isLinked(widget);
    if (isUsed || !saved.size || saved.size[1] >= node.computeSize()[1]) break;
    widget.hidden = true;
    node.setSize([saved.size[0], Math.max(saved.size[1], node.computeSize()[1])]);
  }
}

function showOptions(node) {
  if (!hiddenOptionsOf(node).length) return;
  for (const widget of optionsOf(node)) widget.hidden = false;
  grow(node);
  app.canvas.bringToFront(node);
}

app.registerExtension({
  name: "lazygguf",

  nodeCreated(node) {
    if (node.comfyClass in READERS) chain(node, "onExecuted", (output) => showReport(node, output));
    if (optionsOf(node).length) {
      chain(node, "onConfigure", (saved) => hideOptionsWithoutRoom(node, saved));
    }
  },

  // Brings the reports back when the user returns to a workflow's tab.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) showReport(nodeOf(id), output);
  },

  getNodeMenuItems(node) {
    const names = hiddenOptionsOf(node).map(({ name }) => name);
    const content = `Show ${new Intl.ListFormat("en-GB").format(names)}`;
    return names.length ? [{ content, callback: () => showOptions(node) }] : [];
  },

  async setup() {
    document.head.appendChild(document.createElement("style")).textContent = STYLE;
    api.addEventListener("executing", ({ detail }) => clearWarnings(nodeOf(detail)));
    api.addEventListener("lazygguf.warnings", ({ detail }) => {
      const node = nodeOf(detail.node);
      if (node?.comfyClass === detail.type) showWarnings(node, detail.warnings);
    });
    api.addEventListener("execution_start", clearError);
    api.addEventListener("execution_error", ({ detail }) => showError(detail));
    for (const detail of await (await api.fetchApi("/lazygguf/startup_warnings")).json()) {
      app.extensionManager.toast.add({ severity: "warn", summary: "lazygguf", detail });
    }
  },
});
