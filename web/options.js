// Hides a loader's optional inputs where a workflow, saved before they were added, has no room.
import { app } from "../../scripts/app.js";
import { isLinked } from "./inputs.js";

const LOADER = /^((Dual|Triple|Quadruple)?CLIPLoaderGGUF|UnetLoaderGGUF(Advanced)?)$/;
const OPTIONS = { device: "default", mmproj: "auto", matmul: "exact" };

const optionsOf = (node) =>
  LOADER.test(node?.comfyClass) ? (node.widgets ?? []).filter(({ name }) => name in OPTIONS) : [];
const hiddenOptionsOf = (node) => optionsOf(node).filter((widget) => widget.hidden);

function hideOptionsWithoutRoom(node, saved) {
  for (const widget of optionsOf(node).reverse()) {
    const isUsed = widget.value !== OPTIONS[widget.name] || isLinked(node, widget.name);
    if (isUsed || !saved.size || saved.size[1] >= node.computeSize()[1]) break;
    widget.hidden = true;
    node.setSize([saved.size[0], Math.max(saved.size[1], node.computeSize()[1])]);
  }
}

function showOptions(node) {
  for (const widget of optionsOf(node)) widget.hidden = false;
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
  app.canvas.bringToFront(node);
}

export function menuItemsOf(node) {
  const names = hiddenOptionsOf(node).map(({ name }) => name);
  const content = `Show ${new Intl.ListFormat("en-GB").format(names)}`;
  return names.length ? [{ content, callback: () => showOptions(node) }] : [];
}

app.registerExtension({
  name: "lazygguf.options",

  nodeCreated(node) {
    if (!optionsOf(node).length) return;
    const own = node.onConfigure;
    node.onConfigure = function (saved, ...rest) {
      own?.call(this, saved, ...rest);
      hideOptionsWithoutRoom(node, saved);
    };
  },

  getNodeMenuItems: menuItemsOf,
});
