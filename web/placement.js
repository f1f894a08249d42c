// Finds a place for a node's card. A box is { left, top, width, height }, in pixels on the screen.

// Above a node, this leaves room for its sign.
const GAP = 6;
const GAP_ABOVE = 18;
// How much worse than a covered node are a pixel outside the view, and a covered message.
const CUT_OFF = 30;
const COVERS_A_MESSAGE = 1e6;

function overlap(a, b) {
  const width = Math.min(a.left + a.width, b.left + b.width) - Math.max(a.left, b.left);
  const height = Math.min(a.top + a.height, b.top + b.height) - Math.max(a.top, b.top);
  return Math.max(width, 0) * Math.max(height, 0);
}

function cornersAround(box, width, height) {
  const [right, bottom] = [box.left + box.width, box.top + box.height];
  const sideBySide = [box.top, bottom - height].flatMap((top) => [
    [right + GAP, top],
    [box.left - GAP - width, top],
  ]);
  const oneOverTheOther = [box.left, right - width].flatMap((left) => [
    [left, bottom + GAP],
    [left, box.top - GAP_ABOVE - height],
  ]);
  return [...oneOverTheOther, ...sideBySide];
}

// Returns the box beside `node` that hides least. Where each would cover a message, it goes
// beside a message instead. A card leaves the view with its node.
export function placeCard(node, width, height, { view, nodes, messages }) {
  const covered = (box, others) => others.reduce((sum, other) => sum + overlap(box, other), 0);
  const cost = (box) =>
    covered(box, nodes) +
    covered(box, [node, ...messages]) * COVERS_A_MESSAGE +
    (overlap(node, view) ? (width * height - overlap(box, view)) * CUT_OFF : 0) +
    Math.hypot(box.left - node.left, box.top - node.top);
  const best = (anchors) =>
    anchors
      .flatMap((anchor) => cornersAround(anchor, width, height))
      .map(([left, top]) => ({ left, top, width, height }))
      .map((box) => ({ box, cost: cost(box) }))
      .reduce((a, b) => (b.cost < a.cost - 1 ? b : a)).box;
  const beside = best([node]);
  return covered(beside, messages) ? best([node, ...messages]) : beside;
}
