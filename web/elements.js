// Makes elements. Messages hold text from model files, so strings only ever become text nodes.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function button(className, text, onclick) {
  return Object.assign(element("button", className, text), { type: "button", onclick });
}
