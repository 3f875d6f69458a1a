// All text reaches the page through here or through `textContent`, so none is ever read as HTML.

export const byId = (id) => document.getElementById(id);

/** Make an element. Strings among its children become text. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function makeShape(tag, attributes = {}, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.append(...children);
  return shape;
}
