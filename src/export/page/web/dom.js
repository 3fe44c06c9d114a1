// Elements, canvases and the tooltip. Text only ever becomes text nodes.

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string} className @param {...(Node | string)} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} key Lets it keep the focus when it is made anew.
 * @param {string} className @param {() => void} press @param {...(Node | string)} children
 */
export function button(key, className, press, ...children) {
  const made = element('button', className, ...children);
  made.dataset.key = key;
  made.addEventListener('click', press);
  return made;
}

/** @param {HTMLElement} parent @param {(Node | string)[]} children */
export function fill(parent, children) {
  const focused = document.activeElement;
  const key = focused instanceof HTMLElement && parent.contains(focused) ? focused.dataset.key : undefined;
  parent.replaceChildren(...children);
  if (key !== undefined)
    [...parent.querySelectorAll('button')].find((it) => it.dataset.key === key)?.focus({ preventScroll: true });
}

/** Gives the style sheet's colours by their names. */
export function palette() {
  const style = getComputedStyle(document.documentElement);
  /** @type {Map<string, string>} */
  const known = new Map();
  return (/** @type {string} */ name) => {
    if (!known.has(name)) known.set(name, style.getPropertyValue(`--${name}`));
    return known.get(name) ?? '';
  };
}

/**
 * A canvas as tall as its scroller shows, of content that may be far taller than a canvas can be.
 * @param {string} id That of the scroller.
 */
export function surface(id) {
  const scroller = byId(id);
  const canvas = element('canvas', '');
  const content = element('div', '', canvas);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
  scroller.append(content);
  return {
    scroller,
    canvas,
    context,
    /** Clears it, and gives the part that is seen. @param {number} contentHeight */
    begin(contentHeight) {
      content.style.height = `${contentHeight}px`;
      const [width, height] = [scroller.clientWidth, Math.min(contentHeight, scroller.clientHeight)];
      [canvas.width, canvas.height] = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
      Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
      context.scale(devicePixelRatio, devicePixelRatio);
      context.font = `12px ${getComputedStyle(scroller).fontFamily}`;
      context.textBaseline = 'middle';
      return { width, height, top: scroller.scrollTop };
    },
    /** Scrolls as little as shows this part. @param {number} top @param {number} bottom */
    reveal(top, bottom) {
      scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, bottom - scroller.clientHeight));
    },
  };
}

/**
 * Draws as much of a text as fits.
 * @param {CanvasRenderingContext2D} context @param {string} text @param {number} x @param {number} y @param {number} room
 */
export function drawText(context, text, x, y, room) {
  if (room < 18) return;
  const [most, isTooWide] = [Math.floor(room / 3), (/** @type {string} */ it) => context.measureText(it).width > room];
  let shown = text.slice(0, most);
  if (shown.length < text.length || isTooWide(shown)) {
    let length = Math.floor((shown.length * room) / Math.max(room, context.measureText(shown).width));
    while (length > 0 && isTooWide(`${text.slice(0, length)}…`)) length -= 1 + (length >> 4);
    shown = length > 1 ? `${text.slice(0, length)}…` : '';
  }
  context.fillText(shown, x, y);
}

/** @param {{clientX: number, clientY: number}} at @param {string} title @param {string[]} lines */
export function showTip({ clientX, clientY }, title, lines) {
  const tip = byId('tip');
  tip.replaceChildren(
    element('b', '', title.slice(0, 600)),
    ...lines.filter(Boolean).map((it) => element('div', '', it.slice(0, 600))),
  );
  tip.hidden = false;
  const left = Math.min(clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 6);
  const top = clientY + 18 + tip.offsetHeight < innerHeight ? clientY + 18 : clientY - tip.offsetHeight - 12;
  tip.style.transform = `translate(${Math.max(0, left)}px, ${Math.max(0, top)}px)`;
}

export function hideTip() {
  byId('tip').hidden = true;
}

/** Where a place on a canvas is in the window. @param {HTMLElement} canvas @param {number} x @param {number} y */
export function inWindow(canvas, x, y) {
  const { left, top } = canvas.getBoundingClientRect();
  return { clientX: left + x, clientY: top + y };
}

/** @param {HTMLElement} target @param {Record<string, () => void>} actions By key. */
export function onKeys(target, actions) {
  target.addEventListener('keydown', (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
