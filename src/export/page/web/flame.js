// Draws the flame graph, root first, and zooms it by mouse and keyboard.
import { ancestryOf, childrenOf, rootBox, zoomTo, zoomedBox } from './boxes.js';
import { KIND } from './data.js';
import { drawText, hideTip, inWindow, onKeys, palette, showTip, surface } from './dom.js';
import { CHANNEL } from './sums.js';
import { matcher } from './view.js';
import { amount, percent, signed } from './words.js';

const BOX_HEIGHT = 20;
const NARROWEST_BOX = 0.6;

/** @typedef {{box: import('./types.js').Box, x: number, width: number, depth: number}} Placed */

export class Flame {
  /** @param {import('./types.js').Scene} scene */
  constructor(scene) {
    this.scene = scene;
    this.surface = surface('flame');
    this.root = this.zoomed = rootBox(scene);
    /** By depth, from left to right. @type {Placed[][]} */
    this.rows = [];
    /** @type {import('./types.js').Box | null} */
    this.cursor = null;
    const { canvas, scroller } = this.surface;
    scroller.addEventListener('scroll', () => this.draw());
    scroller.addEventListener('blur', () => this.point(undefined));
    canvas.addEventListener('pointerleave', () => this.point(undefined));
    canvas.addEventListener('pointermove', (event) => this.point(this.placedAt(event), event));
    canvas.addEventListener('click', (event) => this.open(this.placedAt(event)?.box));
    const move = (/** @type {(from: Placed) => Placed | undefined} */ step) => () => {
      const from = this.rows.flat().find((it) => it.box === this.cursor);
      const to = from ? (step(from) ?? from) : this.rows[ancestryOf(this.zoomed).length - 1][0];
      this.surface.reveal(to.depth * BOX_HEIGHT, (to.depth + 1) * BOX_HEIGHT);
      this.point(
        to,
        inWindow(canvas, to.x + Math.min(40, to.width / 2), (to.depth + 0.5) * BOX_HEIGHT - scroller.scrollTop),
      );
    };
    onKeys(scroller, {
      ArrowDown: move((from) => this.rows[from.depth + 1]?.find((it) => it.box.parent === from.box)),
      ArrowUp: move((from) => this.rows[from.depth - 1]?.find((it) => it.box === from.box.parent)),
      ArrowRight: move((from) => this.rows[from.depth].find((it) => it.x > from.x)),
      ArrowLeft: move((from) => this.rows[from.depth].findLast((it) => it.x < from.x)),
      Enter: () => this.open(this.cursor),
      Backspace: () => this.open(this.zoomed.parent),
      Escape: () => this.open(this.root),
    });
  }

  /** @param {import('./types.js').Scene} scene */
  show(scene) {
    const before = this.scene;
    this.scene = scene;
    if (before.sums !== scene.sums || before.view.inverted !== scene.view.inverted) this.root = rootBox(scene);
    this.zoomed = zoomedBox(scene, this.root);
    this.layOut();
    this.draw();
    const named = this.rows.flat().filter((it) => this.isNamed(it.box));
    const depth = named.reduce((a, b) => (b.width >= a.width ? b : a), named[0])?.depth;
    const isNews =
      before === scene ||
      before.view.name !== scene.view.name ||
      before.view.zoom !== scene.view.zoom ||
      before.layer !== scene.layer;
    if (isNews && depth) this.surface.reveal((depth - 1) * BOX_HEIGHT, (depth + 12) * BOX_HEIGHT);
  }

  layOut() {
    const width = this.surface.scroller.clientWidth;
    this.rows = ancestryOf(this.zoomed).map((box, depth) => [{ box, x: 0, width, depth }]);
    for (let row = this.rows[this.rows.length - 1]; row.length > 0;) {
      row = row.flatMap(({ box, x, depth }) => {
        const placed = [];
        for (const child of childrenOf(this.scene, box)) {
          const own = (child.width / this.zoomed.width) * width;
          if (own >= NARROWEST_BOX) placed.push({ box: child, x, width: own, depth: depth + 1 });
          x += own;
        }
        return placed;
      });
      if (row.length > 0) this.rows.push(row);
    }
  }

  draw() {
    const [{ context }, { view }, colour] = [this.surface, this.scene, palette()];
    const { height, top } = this.surface.begin(Math.max(this.rows.length, 8) * BOX_HEIGHT);
    const [matches, zoomedDepth] = [matcher(view.search), ancestryOf(this.zoomed).length - 1];
    for (const { box, x, width, depth } of this.rows
      .slice(Math.floor(top / BOX_HEIGHT), Math.ceil((top + height) / BOX_HEIGHT))
      .flat()) {
      const [y, name, inner] = [depth * BOX_HEIGHT - top, this.nameOf(box), width > 3 ? width - 1 : width];
      const [isMatch, shade] = [view.search !== '' && box.parent !== null && matches(name), this.shadeOf(box)];
      context.globalAlpha = isMatch || (view.search === '' && depth >= zoomedDepth) ? 1 : 0.35;
      context.fillStyle = colour(isMatch ? 'match' : shade);
      context.beginPath();
      context.roundRect(x, y, inner, BOX_HEIGHT - 1, width > 8 ? 3 : 0);
      context.fill();
      if (!this.scene.report.diff && !isMatch && shade !== 'link')
        this.drawOtherShare(box, shade, [x, y, inner], colour);
      context.globalAlpha = Math.max(0.75, context.globalAlpha);
      context.fillStyle = colour(isMatch || shade === 'link' || shade === 'broken' ? 'on-strong' : 'ink');
      drawText(context, name, x + 5, y + BOX_HEIGHT / 2, width - 9);
      if (box === this.cursor || this.isNamed(box)) {
        [context.globalAlpha, context.lineWidth, context.strokeStyle] = [
          1,
          box === this.cursor ? 1.5 : 2,
          colour('ink'),
        ];
        context.strokeRect(x + 1, y + 1, Math.max(0.5, inner - 2), BOX_HEIGHT - 3);
      }
    }
  }

  /**
   * A line under a box, as long as the time that its colour leaves out.
   * @param {import('./types.js').Box} box @param {string} shade @param {number[]} place @param {(name: string) => string} colour
   */
  drawOtherShare(box, shade, [x, y, width], colour) {
    const running = box.amounts[CHANNEL.running] / box.width;
    this.surface.context.fillStyle = colour(shade === 'box-running' ? 'waiting-strong' : 'running');
    this.surface.context.fillRect(x, y + BOX_HEIGHT - 3, width * (shade === 'box-running' ? 1 - running : running), 2);
  }

  /** @param {import('./types.js').Box} box */
  shadeOf(box) {
    const [after, before] = [box.amounts[CHANNEL.time], box.amounts[CHANNEL.before]];
    if (this.scene.report.diff) {
      const steps = [1.05, 1.25, 2].filter((it) => Math.max(before, after) >= Math.min(before, after) * it).length;
      return steps === 0 || before === after ? 'box-group' : `${after > before ? 'grew' : 'shrank'}-${steps}`;
    }
    if (box.kind === KIND.end) return 'broken';
    if (box.kind === KIND.wait && box.members.some((it) => this.scene.layer.nodes.ends[it] > it + 1)) return 'link';
    if (box.amounts[CHANNEL.idle] >= box.width * (1 - 1e-9)) return 'idle';
    if (box.kind === KIND.group) return 'box-group';
    return box.amounts[CHANNEL.running] * 2 >= box.width ? 'box-running' : 'box-waiting';
  }

  /** @param {import('./types.js').Box} box */
  nameOf(box) {
    return box.parent ? this.scene.layer.texts[box.name] : box.width > 0 ? 'all' : 'No samples';
  }

  /** Whether it is of the function whose details are shown. @param {import('./types.js').Box} box */
  isNamed(box) {
    return box.kind !== KIND.group && this.nameOf(box) === this.scene.view.name;
  }

  /** @param {MouseEvent} event */
  placedAt({ offsetX, offsetY }) {
    const row = this.rows[Math.floor((offsetY + this.surface.scroller.scrollTop) / BOX_HEIGHT)];
    return row?.find((it) => offsetX >= it.x && offsetX < it.x + it.width);
  }

  /** @param {Placed | undefined} placed @param {{clientX: number, clientY: number}} [at] */
  point(placed, at) {
    if (this.cursor !== (placed?.box ?? null)) {
      this.cursor = placed?.box ?? null;
      this.draw();
    }
    this.surface.canvas.style.cursor = placed ? 'pointer' : '';
    if (!placed || !at) return hideTip();
    const { scene } = this;
    const [time, before, running] = placed.box.amounts;
    showTip(
      at,
      this.nameOf(placed.box),
      scene.report.diff
        ? [`${amount(scene, before)} before, ${amount(scene, time)} after`, signed(scene, time - before)]
        : [`${amount(scene, time)}, ${percent(time, this.root.width)} of all`, `${percent(running, time)} running`],
    );
  }

  /** @param {import('./types.js').Box | null | undefined} box */
  open(box) {
    if (box) this.scene.go({ zoom: zoomTo(this.scene, box), name: box.kind === KIND.code ? this.nameOf(box) : '' });
  }
}
