// What the overview and the timeline share: the time axis, and dragging along it.

export const AXIS_HEIGHT = 20;
const SHORTEST_DRAG = 4;

export class Axis {
  /** @param {number} canvasWidth @param {import('./types.js').Span} time */
  constructor(canvasWidth, time) {
    this.left = Math.round(Math.min(270, Math.max(96, canvasWidth * 0.22)));
    this.width = Math.max(1, Math.floor(canvasWidth - this.left - 4));
    this.time = time;
  }

  /** It stays within the axis, as does `timeAt`. @param {number} time */
  x(time) {
    return this.left + Math.min(1, Math.max(0, (time - this.time[0]) / (this.time[1] - this.time[0]))) * this.width;
  }

  /** @param {number} x */
  timeAt(x) {
    return this.time[0] + Math.min(1, Math.max(0, (x - this.left) / this.width)) * (this.time[1] - this.time[0]);
  }

  /** Places at round times, with their labels. @param {number} period In seconds. */
  ticks(period) {
    const [from, to] = this.time.map((it) => it * period);
    const least = ((to - from) * 80) / this.width;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * ([1, 2, 5].find((it) => it * power >= least) ?? 10);
    const [first, decimals] = [Math.ceil(from / step - 1e-9), Math.max(0, -Math.floor(Math.log10(step) + 1e-9))];
    const seconds = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, it) => (first + it) * step);
    return seconds.map((it) => ({ x: Math.round(this.x(it / period)), label: `${it.toFixed(decimals)} s` }));
  }

  /** @param {CanvasRenderingContext2D} context @param {number} period @param {(name: string) => string} colour */
  draw(context, period, colour) {
    for (const { x, label } of this.ticks(period)) {
      context.fillStyle = colour('line');
      context.fillRect(x, 3, 1, AXIS_HEIGHT - 3);
      context.fillStyle = colour('faint');
      if (x + context.measureText(label).width + 4 < this.left + this.width)
        context.fillText(label, x + 4, AXIS_HEIGHT / 2);
    }
  }
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {object} on Places are in the canvas's pixels.
 * @param {(x: number) => boolean} on.mayBegin
 * @param {(span: import('./types.js').Span | null) => void} on.drag
 * @param {(span: import('./types.js').Span) => void} on.drop
 * @param {(event: PointerEvent) => void} on.click
 * @param {(event: PointerEvent) => void} on.hover
 */
export function onDrag(canvas, on) {
  /** @type {number | null} */
  let start = null;
  /** @returns {import('./types.js').Span | null} */
  const dragged = (/** @type {PointerEvent} */ { offsetX }) =>
    start !== null && on.mayBegin(start) && Math.abs(offsetX - start) >= SHORTEST_DRAG
      ? [Math.min(start, offsetX), Math.max(start, offsetX)]
      : null;
  const end = () => {
    start = null;
    on.drag(null);
  };
  canvas.addEventListener('pointerdown', (event) => {
    if (event.button !== 0) return;
    start = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener('pointermove', (event) => (start === null ? on.hover(event) : on.drag(dragged(event))));
  canvas.addEventListener('pointercancel', end);
  canvas.addEventListener('pointerup', (event) => {
    const [span, wasDown] = [dragged(event), start !== null];
    end();
    if (span) on.drop(span);
    else if (wasDown) on.click(event);
  });
}
