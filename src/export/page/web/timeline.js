// Draws processes and threads over the selected time, with marks and the critical path.
import { AXIS_HEIGHT, Axis, onDrag } from './axis.js';
import { KIND, STATES, runsIn, search } from './data.js';
import { drawText, hideTip, inWindow, onKeys, palette, showTip, surface } from './dom.js';
import { LaneChooser, coverage } from './lanes.js';
import { lanesOf, selecting, selectionOf, timeOf, toggledIn } from './view.js';
import { duration } from './words.js';

const LANE_HEIGHT = 24;
const BAR_HEIGHT = 17;
const INDENT = 12;
const MOST_MARK_ROWS = 3;
/** With more runs than this in sight, none is wide enough for words. */
const MOST_WORDED_RUNS = 4000;
const STATE_WORDS = { running: 'Running', queued: 'Waiting for a CPU', waiting: 'Waiting', idle: 'Idle' };

/** @typedef {(name: string) => string} Colour */

export class Timeline {
  /** @param {import('./types.js').Scene} scene @param {import('./types.js').Job} job */
  constructor(scene, job) {
    this.scene = scene;
    this.job = job;
    this.surface = surface('lanes');
    this.axis = new Axis(0, [0, 1]);
    /** @type {import('./types.js').Lane[]} */
    this.lanes = [];
    /** @type {Map<import('./types.js').Lane, Float64Array[]>} */
    this.coverages = new Map();
    /** By thread, the innermost lane that shows it. */
    this.laneOf = new Int32Array(job.threads.length);
    /** @type {import('./types.js').Job['marks'][]} */
    this.markRows = [];
    this.cursor = -1;
    this.listenToPointer();
    this.listenToKeys();
  }

  listenToPointer() {
    const { canvas, scroller } = this.surface;
    scroller.addEventListener('scroll', () => this.draw());
    canvas.addEventListener('pointerleave', hideTip);
    onDrag(canvas, {
      mayBegin: (x) => x >= this.axis.left,
      drag: (span) => this.draw(span),
      drop: ([from, to]) => this.select(this.axis.timeAt(from), this.axis.timeAt(to)),
      click: (event) => this.click(event),
      hover: (event) => this.point(event),
    });
    canvas.addEventListener(
      'wheel',
      (event) => {
        if (!event.ctrlKey && !event.metaKey) return;
        event.preventDefault();
        this.zoom(event.deltaY > 0 ? 1.25 : 0.8, this.axis.timeAt(event.offsetX), this.scene.view.from >= 0);
      },
      { passive: false },
    );
  }

  listenToKeys() {
    const { canvas, scroller } = this.surface;
    const move = (/** @type {number} */ step) => () => {
      this.cursor = Math.min(this.lanes.length - 1, Math.max(0, this.cursor + step));
      this.surface.reveal(this.cursor * LANE_HEIGHT, this.headHeight() + (this.cursor + 1) * LANE_HEIGHT);
      this.draw();
      const y = this.headHeight() + (this.cursor + 0.5) * LANE_HEIGHT - scroller.scrollTop;
      if (this.cursor >= 0) showTip(inWindow(canvas, this.axis.left, y), this.lanes[this.cursor].label, []);
    };
    const pan = (/** @type {number} */ part) => () => {
      const [from, to] = this.axis.time;
      const step = Math.sign(part) * Math.ceil((to - from) * Math.abs(part));
      this.select(from + step, to + step, true);
    };
    const zoom = (/** @type {number} */ factor) => () =>
      this.zoom(factor, (this.axis.time[0] + this.axis.time[1]) / 2, false);
    scroller.addEventListener('blur', () => {
      this.cursor = -1;
      hideTip();
      this.draw();
    });
    onKeys(scroller, {
      ArrowDown: move(1),
      ArrowUp: move(-1),
      ArrowLeft: pan(-0.25),
      ArrowRight: pan(0.25),
      '+': zoom(0.5),
      '=': zoom(0.5),
      '-': zoom(2),
      Enter: () => this.pick(this.lanes[this.cursor], this.lanes[this.cursor]?.bars[0]),
      ' ': () => this.toggle(this.lanes[this.cursor]),
      Escape: () => this.scene.go({ from: -1, to: -1, process: -1, thread: -1 }),
    });
  }

  /** @param {import('./types.js').Scene} scene */
  show(scene) {
    const [old, axis] = [this.scene, new Axis(this.surface.scroller.clientWidth, timeOf(scene))];
    const isSame =
      old.layer === scene.layer &&
      selectionOf(old.view) === selectionOf(scene.view) &&
      old.view.toggled === scene.view.toggled &&
      axis.width === this.axis.width;
    [this.scene, this.axis] = [scene, axis];
    if (!isSame) {
      this.lanes = new LaneChooser(scene, this.job).lanes;
      this.coverages.clear();
      this.laneOf.fill(-1);
      this.lanes.forEach((lane, place) => lane.threads.forEach((it) => (this.laneOf[it] = place)));
      this.placeMarks();
    }
    this.draw();
  }

  placeMarks() {
    this.markRows = [];
    for (const mark of this.job.marks.filter(
      ([start, end]) => start <= this.axis.time[1] && end >= this.axis.time[0],
    )) {
      const free = this.markRows.find(
        (row, place) => row[row.length - 1][1] <= mark[0] || place === MOST_MARK_ROWS - 1,
      );
      if (free) free.push(mark);
      else this.markRows.push([mark]);
    }
  }

  headHeight() {
    return AXIS_HEIGHT + this.markRows.length * LANE_HEIGHT + 2;
  }

  /** @param {import('./types.js').Span | null} [dragged] */
  draw(dragged) {
    const [{ context }, { axis }, colour, head] = [this.surface, this, palette(), this.headHeight()];
    const { width, height, top } = this.surface.begin(head + this.lanes.length * LANE_HEIGHT + 2);
    context.fillStyle = colour('well');
    for (const { x } of axis.ticks(this.scene.report.scales[0])) context.fillRect(x, 0, 1, height);
    const [first, end] = [
      Math.floor(top / LANE_HEIGHT),
      Math.min(this.lanes.length, Math.ceil((top + height - head) / LANE_HEIGHT)),
    ];
    for (let place = first; place < end; place++) this.drawLane(place, head + place * LANE_HEIGHT - top, colour);
    this.drawPath(head - top + BAR_HEIGHT + 3.5, colour);
    context.fillStyle = colour('card');
    context.fillRect(0, 0, width, head - 1);
    axis.draw(context, this.scene.report.scales[0], colour);
    this.drawMarks(colour);
    if (!dragged) return;
    const [from, to] = dragged.map((it) => axis.x(axis.timeAt(it)));
    [context.fillStyle, context.globalAlpha] = [colour('accent'), 0.22];
    context.fillRect(from, 0, to - from, height);
  }

  /** @param {number} place @param {number} y @param {Colour} colour */
  drawLane(place, y, colour) {
    const [{ context }, { axis }, lane, { view }] = [this.surface, this, this.lanes[place], this.scene];
    const [first, end] = lanesOf(this.scene);
    const isPicked = lane.thread >= 0 ? lane.thread === view.thread : !lane.isPacked && lane.bars[0] === view.process;
    const isLeftOut =
      Math.max(view.process, view.thread) >= 0 && !isPicked && !lane.threads.some((it) => it >= first && it < end);
    const [x, middle] = [this.labelX(lane), y + 2 + BAR_HEIGHT / 2];
    context.fillStyle = colour(place === this.cursor ? 'line' : 'picked');
    if (isPicked || place === this.cursor) context.fillRect(0, y - 1, axis.left + axis.width + 4, LANE_HEIGHT);
    context.globalAlpha = isLeftOut ? 0.35 : 1;
    context.fillStyle = colour(lane.bars.length > 0 && !lane.isPacked ? 'ink' : 'faint');
    if (lane.toggle) context.fillText(lane.toggle.isOpen ? '▾' : '▸', x - 11, middle);
    drawText(context, lane.label, x, middle, axis.left - x - 8);
    context.fillStyle = colour('idle');
    let drawnUntil = 0;
    for (const process of lane.bars.map((it) => this.job.processes[it])) {
      const to = axis.x(process.lastEnd);
      if (to < drawnUntil) continue;
      const from = axis.x(process.start);
      drawnUntil = Math.max(from + 1.5, to);
      context.fillRect(from, y + 2, drawnUntil - from, BAR_HEIGHT);
    }
    this.drawStates(lane, y + 2, colour);
    if (lane.isPacked) this.drawBarLabels(lane, y + 2, colour);
    else if (lane.threads.length === 1) this.drawRunLabels(lane.threads[0], y + 2, colour);
    context.globalAlpha = 1;
  }

  /** @param {import('./types.js').Lane} lane */
  labelX(lane) {
    return 16 + Math.min(lane.depth * INDENT, this.axis.left / 3);
  }

  /** Stacks the states from below. Of several threads, the busier state wins. @param {import('./types.js').Lane} lane @param {number} y @param {Colour} colour */
  drawStates(lane, y, colour) {
    const [{ context }, { axis }] = [this.surface, this];
    const levels =
      this.coverages.get(lane) ?? coverage(this.scene.layer, lane.threads, axis.time, axis.width, this.scene.view);
    this.coverages.set(lane, levels);
    const heights = levels.map(() => new Uint8Array(axis.width));
    for (let x = 0; x < axis.width; x++) {
      for (let state = 0, below = 0; state < levels.length; state++) {
        below += levels[state][x];
        heights[state][x] = Math.round(Math.min(1, below) * BAR_HEIGHT);
      }
    }
    for (let state = heights.length - 1; state >= 0; state--) {
      context.fillStyle = colour(STATES[state] ?? 'idle');
      for (let x = 0, start = 0; x < axis.width; x++) {
        if (x + 1 < axis.width && heights[state][x + 1] === heights[state][x]) continue;
        const isSeen = heights[state][x] > 0 && (x > start || heights[state][x] > (heights[state - 1]?.[x] ?? 0));
        if (isSeen) context.fillRect(axis.left + start, y + BAR_HEIGHT, x + 1 - start, -heights[state][x]);
        start = x + 1;
      }
    }
  }

  /** @param {import('./types.js').Lane} lane @param {number} y @param {Colour} colour */
  drawBarLabels(lane, y, colour) {
    const { context } = this.surface;
    for (const process of lane.bars.map((it) => this.job.processes[it])) {
      const from = this.axis.x(process.start);
      const to = this.axis.x(process.lastEnd);
      if (to - from < 4) continue;
      context.fillStyle = colour('card');
      context.fillRect(to - 1, y, 1, BAR_HEIGHT);
      context.fillStyle = colour('on-lane');
      drawText(context, process.label, from + 4, y + BAR_HEIGHT / 2 + 0.5, to - from - 8);
    }
  }

  /** @param {number} thread @param {number} y @param {Colour} colour */
  drawRunLabels(thread, y, colour) {
    const { layer } = this.scene;
    const [first, end] = runsIn(layer, thread, ...this.axis.time);
    const wordsOf = (/** @type {number} */ run) =>
      layer.doings[layer.runs.doings[run]].what ||
      layer.texts[layer.nodes.names[layer.nodes.innermost[layer.runs.nodes[run]]]];
    this.surface.context.fillStyle = colour('on-lane');
    for (let run = first, since = first; run < end && end - first < MOST_WORDED_RUNS; run++) {
      const finish = layer.runs.starts[run] + layer.runs.lengths[run];
      if (run + 1 < end && layer.runs.starts[run + 1] === finish && wordsOf(run + 1) === wordsOf(run)) continue;
      const [from, to] = [this.axis.x(layer.runs.starts[since]), this.axis.x(finish)];
      if (to - from > 56)
        drawText(this.surface.context, wordsOf(run), from + 4, y + BAR_HEIGHT / 2 + 0.5, to - from - 8);
      since = run + 1;
    }
  }

  /** @param {number} firstY That of the line under the first lane. @param {Colour} colour */
  drawPath(firstY, colour) {
    const [{ context }, { axis }, { path }] = [this.surface, this, this.job];
    const [along, across] = [new Path2D(), new Path2D()];
    let last = { x: -1, y: 0, width: 0 };
    for (
      let step = search(0, path.length, (it) => path[it][2] > axis.time[0]);
      step < path.length && path[step][1] < axis.time[1];
      step++
    ) {
      const [thread, start, end] = path[step];
      const [from, to, y] = [axis.x(start), axis.x(end), firstY + this.laneOf[thread] * LANE_HEIGHT];
      if (this.laneOf[thread] < 0 || to < last.x + 0.5) continue;
      along.moveTo(Math.min(from, to - 1), y);
      along.lineTo(to, y);
      if (last.x >= 0 && Math.max(to - from, last.width) > 8) {
        across.moveTo(from, last.y);
        across.lineTo(from, y);
      }
      last = { x: to, y, width: to - from };
    }
    [context.strokeStyle, context.lineWidth] = [colour('ink'), 3];
    context.stroke(along);
    [context.lineWidth, context.globalAlpha] = [1, 0.3];
    context.stroke(across);
    context.globalAlpha = 1;
  }

  /** @param {Colour} colour */
  drawMarks(colour) {
    const [{ context }, { axis }] = [this.surface, this];
    context.fillStyle = colour('faint');
    if (this.markRows.length > 0) context.fillText('Marks', 16, AXIS_HEIGHT + LANE_HEIGHT / 2);
    for (const [row, marks] of this.markRows.entries()) {
      const y = AXIS_HEIGHT + row * LANE_HEIGHT + 3;
      for (const [place, [start, end, name]] of marks.entries()) {
        const [from, to] = [axis.x(start), axis.x(end)];
        context.fillStyle = colour(end > start ? 'mark' : 'accent');
        context.fillRect(from, y, Math.max(2, to - from - 1), BAR_HEIGHT);
        context.fillStyle = colour('ink');
        drawText(
          context,
          name,
          from + 5,
          y + BAR_HEIGHT / 2 + 0.5,
          axis.x(marks[place + 1]?.[0] ?? Infinity) - from - 9,
        );
      }
    }
  }

  /** @param {PointerEvent} event */
  thingsAt({ offsetX, offsetY }) {
    const [time, near] = [this.axis.timeAt(offsetX), (3 * (this.axis.time[1] - this.axis.time[0])) / this.axis.width];
    const isInPlot = offsetX >= this.axis.left;
    const find = (/** @type {import('./types.js').Span[]} */ spans) => {
      const places = [0, near].map((slack) =>
        spans.findIndex(([start, end]) => isInPlot && start - slack <= time && time <= end + slack),
      );
      return places.find((it) => it >= 0) ?? -1;
    };
    if (offsetY < this.headHeight()) {
      const marks = this.markRows[Math.floor((offsetY - AXIS_HEIGHT) / LANE_HEIGHT)] ?? [];
      return { time, mark: marks[find(marks.map(([start, end]) => [start, end]))] };
    }
    const lane = this.lanes.at(
      Math.floor((offsetY - this.headHeight() + this.surface.scroller.scrollTop) / LANE_HEIGHT),
    );
    const place = lane?.isPacked
      ? find(lane.bars.map((it) => [this.job.processes[it].start, this.job.processes[it].lastEnd]))
      : 0;
    return { time, lane, process: lane?.bars[place], isInPlot };
  }

  /** @param {PointerEvent} event */
  point(event) {
    const [{ time, mark, lane, process, isInPlot }, [period]] = [this.thingsAt(event), this.scene.report.scales];
    const extent = (/** @type {number} */ start, /** @type {number} */ end) =>
      `${duration((end - start) * period)}, from ${duration(start * period)}`;
    const [thread, life] = [this.job.threads[lane?.thread ?? -1], this.job.processes[process ?? -1]];
    this.surface.canvas.style.cursor = isInPlot === false && lane ? 'pointer' : 'crosshair';
    if (mark) return showTip(event, mark[2], [extent(mark[0], mark[1])]);
    if (!lane || (!thread && !life)) return hideTip();
    const threads = lane.isPacked
      ? lane.threads.filter((it) => it >= life.treeThreads[0] && it < life.treeThreads[1])
      : lane.threads;
    const doing = isInPlot ? this.doingAt(threads, time) : [];
    if (thread) showTip(event, `${thread.name} (${thread.tid})`, doing);
    else
      showTip(event, `${life.label} (${life.pid})`, [
        life.command === life.label ? '' : life.command,
        extent(life.start, life.end),
        ...doing,
      ]);
  }

  /** What the busiest of some threads does. @param {number[]} threads @param {number} time */
  doingAt(threads, time) {
    const { layer } = this.scene;
    const doingOf = (/** @type {number} */ run) => layer.doings[layer.runs.doings[run]];
    const runs = threads
      .map((it) => runsIn(layer, it, Math.floor(time), Math.floor(time) + 1))
      .filter(([first, end]) => first < end);
    const run = runs
      .map(([first]) => first)
      .sort((a, b) => doingOf(a).level - doingOf(b).level)
      .at(0);
    if (run === undefined) return [];
    const names = [];
    for (let node = layer.runs.nodes[run]; node > 0 && names.length < 6; node = layer.nodes.parents[node]) {
      if (layer.nodes.kinds[node] !== KIND.group) names.push(layer.texts[layer.nodes.names[node]].slice(0, 70));
    }
    return [[STATE_WORDS[doingOf(run).state], doingOf(run).what].filter(Boolean).join(': '), names.join(' ← ')];
  }

  /** @param {PointerEvent} event */
  click(event) {
    const { mark, lane, process } = this.thingsAt(event);
    if (mark && mark[1] > mark[0]) this.select(mark[0], mark[1]);
    else if (lane?.toggle && (event.offsetX < this.labelX(lane) || process === undefined)) this.toggle(lane);
    else this.pick(lane, process);
  }

  /** Picking it again lets it go. @param {import('./types.js').Lane | undefined} lane @param {number | undefined} process */
  pick(lane, process) {
    const { view, go } = this.scene;
    if (lane && lane.thread >= 0) go({ process: -1, thread: lane.thread === view.thread ? -1 : lane.thread });
    else if (process !== undefined) go({ thread: -1, process: process === view.process ? -1 : process });
  }

  /** @param {import('./types.js').Lane | undefined} lane */
  toggle(lane) {
    if (lane?.toggle) this.scene.go({ toggled: toggledIn(this.scene.view.toggled, lane.toggle.key) }, true);
  }

  /** @param {number} from @param {number} to @param {boolean} [isMinor] */
  select(from, to, isMinor) {
    this.scene.go(selecting(this.scene.report, from, to), isMinor);
  }

  /** @param {number} factor @param {number} around @param {boolean} isMinor */
  zoom(factor, around, isMinor) {
    const [from, to] = this.axis.time;
    const length = (factor > 1 ? Math.ceil : Math.floor)((to - from) * factor);
    const start = Math.round(around - ((around - from) / (to - from)) * length);
    this.select(start, start + length, isMinor);
  }
}
