// What the other modules ask of a node's inputs.

export const isLinked = (node, name) =>
  node.inputs.some((input) => input.name === name && input.link != null);
