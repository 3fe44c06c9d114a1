// CPU and memory over the whole recording, with the selected time on them.
import { AXIS_HEIGHT, Axis, onDrag } from './axis.js';
import { hideTip, palette, showTip, surface } from './dom.js';
import { accumulate, addStep, coverage } from './lanes.js';
import { lanesOf, selecting, timeOf } from './view.js';
import { duration, size } from './words.js';

const CHART_HEIGHT = 40;
const CHART_GAP = 6;

export class Overview {
  /** @param {import('./types.js').Scene} scene @param {import('./types.js').Job} job */
  constructor(scene, job) {
    this.scene = scene;
    this.job = job;
    this.surface = surface('overview');
    this.axis = new Axis(0, [0, 1]);
    /** By pixel. @type {Record<'running' | 'queued' | 'memory', Float64Array>} */
    this.levels = { running: new Float64Array(), queued: new Float64Array(), memory: new Float64Array() };
    /** What those are of. */
    this.subject = '';
    onDrag(this.surface.canvas, {
      mayBegin: () => true,
      drag: (span) => this.draw(span),
      drop: ([from, to]) => this.scene.go(selecting(scene.report, this.axis.timeAt(from), this.axis.timeAt(to))),
      click: () => this.scene.go({ from: -1, to: -1 }),
      hover: (event) => this.point(event),
    });
    this.surface.canvas.addEventListener('pointerleave', hideTip);
  }

  /** @param {import('./types.js').Scene} scene */
  show(scene) {
    this.scene = scene;
    this.axis = new Axis(
      this.surface.scroller.clientWidth,
      timeOf({ report: scene.report, view: { ...scene.view, from: -1 } }),
    );
    const subject = [this.axis.width, scene.view.process, scene.view.thread].join();
    if (subject !== this.subject) {
      const [first, end] = lanesOf(scene);
      const [running, queued] = coverage(
        scene.layer,
        Array.from({ length: end - first }, (_, it) => first + it),
        this.axis.time,
        this.axis.width,
      );
      [this.subject, this.levels] = [subject, { running, queued, memory: this.memory() }];
    }
    this.draw(null);
  }

  memory() {
    const [{ view }, { processes, threads }, { axis }] = [this.scene, this.job, this];
    const steps = new Float64Array(axis.width + 2);
    const tree = processes.slice(Math.max(0, view.process), processes[view.process]?.treeEnd);
    for (const { memory, end } of view.thread >= 0 ? [processes[threads[view.thread].process]] : tree) {
      let level = 0;
      for (const point of memory) {
        addStep(steps, axis.x(Math.min(point[0], end)) - axis.left, (point[1] - level) * 1000);
        level = point[1];
      }
      addStep(steps, axis.x(end) - axis.left, -level * 1000);
    }
    accumulate(steps);
    return steps;
  }

  /** @param {import('./types.js').Span | null} dragged */
  draw(dragged) {
    const [{ context }, { axis }, { running, queued, memory }, colour] = [this.surface, this, this.levels, palette()];
    const [wanted, peakOf] = [
      running.map((it, x) => it + queued[x]),
      (/** @type {Float64Array} */ levels) => levels.reduce((a, b) => Math.max(a, b), 0),
    ];
    const [cores, bytes] = [Math.max(1, Math.ceil(peakOf(wanted) - 1e-6)), peakOf(memory)];
    const charts = [
      {
        title: 'CPU',
        peak: cores,
        note: `0 to ${cores} ${cores > 1 ? 'threads' : 'thread'}`,
        areas: new Map([
          ['queued', wanted],
          ['running', running],
        ]),
      },
    ];
    if (bytes >= 1)
      charts.push({ title: 'Memory', peak: bytes, note: `0 to ${size(bytes)}`, areas: new Map([['memory', memory]]) });
    const { height } = this.surface.begin(AXIS_HEIGHT + charts.length * (CHART_HEIGHT + CHART_GAP));
    axis.draw(context, this.scene.report.scales[0], colour);
    for (const [place, { title, peak, note, areas }] of charts.entries()) {
      const bottom = AXIS_HEIGHT + place * (CHART_HEIGHT + CHART_GAP) + CHART_HEIGHT;
      context.fillStyle = colour('ink');
      context.fillText(title, 8, bottom - 27);
      context.fillStyle = colour('faint');
      context.fillText(note, 8, bottom - 11);
      context.fillStyle = colour('well');
      context.fillRect(axis.left, bottom - CHART_HEIGHT, axis.width, CHART_HEIGHT);
      for (const [name, levels] of areas) {
        context.fillStyle = colour(name);
        for (let x = 0; x < axis.width; x++)
          context.fillRect(axis.left + x, bottom, 1, (-levels[x] / peak) * (CHART_HEIGHT - 2));
      }
    }
    if (!dragged && this.scene.view.from < 0) return;
    const [from, to] = (dragged?.map((it) => axis.timeAt(it)) ?? timeOf(this.scene)).map((it) => axis.x(it));
    context.fillStyle = colour('veil');
    context.fillRect(axis.left, AXIS_HEIGHT, from - axis.left, height);
    context.fillRect(to, AXIS_HEIGHT, axis.left + axis.width - to, height);
    [context.strokeStyle, context.lineWidth] = [colour('accent'), 2];
    context.strokeRect(from, AXIS_HEIGHT, to - from, height - AXIS_HEIGHT - CHART_GAP);
  }

  /** @param {PointerEvent} event */
  point(event) {
    const [x, { running, queued, memory }] = [Math.floor(event.offsetX - this.axis.left), this.levels];
    if (x < 0 || x >= this.axis.width) return hideTip();
    showTip(event, `At ${duration(this.axis.timeAt(event.offsetX) * this.scene.report.scales[0])}`, [
      `${Math.abs(running[x]).toFixed(1)} on a CPU, ${Math.abs(queued[x]).toFixed(1)} waiting for one`,
      memory[x] >= 1 ? `${size(memory[x])} resident` : '',
    ]);
  }
}
