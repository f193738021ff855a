// JSX that makes DOM nodes. A string only ever becomes text or an attribute's value, never markup.

export type Child = Node | string | number | false | null | undefined | Child[];
type Attributes = Record<string, string | number | boolean | undefined | ((event: Event) => void)>;

declare global {
  namespace JSX {
    type Element = HTMLElement;
    type IntrinsicElements = Record<string, Attributes>;
  }
}

const SVG = new Set(["svg", "path", "circle", "rect", "line", "text"]);

function nodes(children: Child[]): (Node | string)[] {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    if (child === false || child === null || child === undefined) return [];
    // Overrides of direction can make one name look like another.
    const code = (mark: string) => `\\u{${mark.charCodeAt(0).toString(16)}}`;
    return child instanceof Node
      ? child
      : `${child}`.replace(/[\u202a-\u202e\u2066-\u2069]/g, code);
  });
}

export function h(tag: string, attributes: Attributes | null, ...children: Child[]): Element {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name.slice(2).toLowerCase(), value);
    else if (value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : `${value}`);
  }
  return fill(element, children);
}

export function fill<E extends Element>(element: E, ...children: Child[]): E {
  element.replaceChildren();
  for (const node of nodes(children)) element.append(node);
  return element;
}
