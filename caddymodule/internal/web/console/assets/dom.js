// Builds and updates elements. A string is always a text node, never markup.

const svgTags = new Set(["svg", "path", "rect"]);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// el makes an element. An attribute whose name starts with "on" is a handler. Attributes and
// children that are false or missing are left out, and lists of children are flattened.
export function el(tag, attributes = {}, ...children) {
  const node = svgTags.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value !== undefined) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

// patch gives parent these children, but keeps the nodes that it has where it can. So the focus and
// a selection outlast an update. Of handlers, only onclick is carried over.
export function patch(parent, ...children) {
  const fresh = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = [...parent.childNodes];
  fresh.forEach((node, i) => {
    if (!old[i]) parent.append(node);
    else if (old[i].nodeName !== node.nodeName) old[i].replaceWith(node);
    else if (node instanceof Element) patchElement(old[i], node);
    else if (old[i].data !== node.data) old[i].data = node.data;
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

function patchElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  patch(old, [...fresh.childNodes]);
}
