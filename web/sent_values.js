// Has the editor work on our nodes' text before it is sent, as it does on the stock nodes'.
import { app } from "../../scripts/app.js";
import { applyTextReplacements } from "../../scripts/utils.js";
import { isLinked } from "./inputs.js";

const widgetOf = (node, name) => node.widgets.find((widget) => widget.name === name);

// Fills in %date:yyyy-MM-dd% and %Node.widget%.
function fillInPrefix(node) {
  const widget = widgetOf(node, "filename_prefix");
  widget.serializeValue = () => applyTextReplacements(app, widget.value);
}

// The editor picks from {a|b} and drops comments. A file's own tokenizer gets the text as it is.
function resolveOnlyForClip(node) {
  const widget = widgetOf(node, "text");
  const resolve = widget.serializeValue;
  widget.serializeValue = (...values) =>
    isLinked(node, "clip") && resolve ? resolve.apply(widget, values) : widget.value;
}

app.registerExtension({
  name: "lazygguf.sent_values",

  nodeCreated(node) {
    if (["SaveAsGGUF", "SaveImatrixGGUF"].includes(node.comfyClass)) fillInPrefix(node);
    if (node.comfyClass === "TokenizeGGUF") resolveOnlyForClip(node);
  },
});
