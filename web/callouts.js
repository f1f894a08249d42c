// Draws warnings and errors above the canvas: a frame and a sign on the node, and a card beside it.
// No node changes its size, and any node can have them, be it collapsed or another pack's.
import { app } from "../../scripts/app.js";
import { button, element } from "./elements.js";
import { menuItemsOf } from "./options.js";
import { placeCard } from "./placement.js";
import { hasReport } from "./reports.js";

// Below this zoom, and on a collapsed node, a card opens only at a click on its sign.
const LEAST_ZOOM = 0.5;

const layer = element("div", "lazygguf-layer");
const callouts = new Map();

// Returns a node's errors and then its warnings, each as its class and its text.
function rowsOf(node, messages) {
  const rows = new Map();
  for (const kind of ["error", "warning"]) {
    for (const { source, error, warnings } of messages) {
      const from = source === node ? "" : `${source.getTitle()}: `;
      for (const text of (kind === "error" ? error && [error] : warnings) || []) {
        rows.set(from + text, [`lazygguf-${kind}`, from + text]);
      }
    }
  }
  return [...rows.values()];
}

// `isOpen` is the user's choice, once there is one.
function makeCallout(node, rows, isOpen) {
  const toggle = () => (callout.isOpen = card.hidden);
  const close = button("", "×", toggle);
  const texts = rows.map(([className, text]) => element("div", className, text));
  const card = element("div", "lazygguf-card", element("header", "", node.getTitle(), close));
  card.append(element("section", "", ...texts));
  if (rows.some(([, text]) => text.includes("mmproj"))) {
    card.append(...menuItemsOf(node).map(({ content, callback }) => button("", content, callback)));
  }
  const sign = button("lazygguf-sign", `⚠ ${rows.length}`, toggle);
  const frame = element("div", "lazygguf-frame", sign);
  const root = element("div", `lazygguf-callout ${rows[0][0]}s`, frame, card);
  root.dataset.ofNode = node.id;
  card.role = "alert";
  close.title = "Close";
  sign.title = "Show or hide lazygguf's messages";
  const callout = { node, root, frame, sign, card, isOpen };
  return callout;
}

// Adds and removes callouts, until there is one for each node of the open graph with a message.
function update(messagesByNode) {
  const wanted = new Set();
  const workflow = app.extensionManager.workflow.activeWorkflow?.path;
  for (const [node, messages] of messagesByNode) {
    const rows = node.graph === app.canvas.graph ? rowsOf(node, messages) : [];
    if (!rows.length) continue;
    const key = JSON.stringify([workflow, node.id, node.getTitle(), rows]);
    wanted.add(key);
    const old = callouts.get(key);
    if (old?.node === node) continue;
    old?.root.remove(); // An undo has made the node anew.
    callouts.set(key, makeCallout(node, rows, old?.isOpen));
    layer.append(callouts.get(key).root);
  }
  for (const [key, { root }] of callouts) {
    if (wanted.has(key)) continue;
    root.remove();
    callouts.delete(key);
  }
}

function move({ style }, box) {
  for (const [name, value] of Object.entries(box)) style[name] = `${Math.round(value)}px`;
}

export function drawCallouts(messagesByNode) {
  update(messagesByNode);
  if (!callouts.size) return;
  const { canvas, ds, graph } = app.canvas;
  if (!layer.isConnected) canvas.after(layer);
  const origin = layer.getBoundingClientRect();
  const boxOfElement = (each) => {
    const { left, top, width, height } = each.getBoundingClientRect();
    return { left: left - origin.left, top: top - origin.top, width, height };
  };
  const boxOf = (node) => {
    const [x, y, width, height] = node.getBounding();
    const [left, top] = [x + ds.offset[0], y + ds.offset[1]].map((each) => each * ds.scale);
    return { left, top, width: width * ds.scale, height: height * ds.scale };
  };
  for (const { node, frame } of callouts.values()) move(frame, boxOf(node));
  const scene = {
    // The canvas goes on under the editor's bars and panels.
    view: boxOfElement(document.querySelector(".graph-canvas-panel") ?? canvas),
    nodes: graph.nodes.map(boxOf),
    messages: graph.nodes.filter(hasReport).map(boxOf),
  };
  scene.messages.push(...[...callouts.values()].map(({ sign }) => boxOfElement(sign)));
  for (const { node, card, isOpen } of callouts.values()) {
    card.hidden = !(isOpen ?? (ds.scale >= LEAST_ZOOM && !node.flags.collapsed));
    if (card.hidden) continue;
    const box = placeCard(boxOf(node), card.offsetWidth, card.offsetHeight, scene);
    move(card, { left: box.left, top: box.top });
    scene.messages.push(box);
  }
}
