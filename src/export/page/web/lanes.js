// Chooses the timeline's lanes for a stretch of time, and sums their states by pixel.
import { runsIn } from './data.js';
import { MODES, timeOf } from './view.js';
import { counted } from './words.js';

/** With more descendants than this, a process's children share lanes, or are closed. */
const MOST_LISTED = 24;
const MOST_THREAD_LANES = 6;
const DEEPEST_OPEN = 24;
const NOTABLY_BUSY = 0.05;
/** After the four states: time that the view leaves out. */
export const LEFT_OUT = 4;

/** @typedef {import('./types.js').Lane} Lane */

export class LaneChooser {
  /** @param {import('./types.js').Scene} scene @param {import('./types.js').Job} job */
  constructor(scene, job) {
    this.scene = scene;
    this.job = job;
    this.time = timeOf(scene);
    this.toggled = new Set(scene.view.toggled.split('.'));
    this.picked = scene.view.thread >= 0 ? job.threads[scene.view.thread].process : scene.view.process;
    /** @type {Lane[]} */
    this.lanes = [];
    /** By process: how many before it are alive in the time. */
    this.aliveBefore = [0];
    job.processes.forEach((_, place) => this.aliveBefore.push(this.aliveBefore[place] + Number(this.isAlive(place))));
    this.addFamily(
      [...job.processes.keys()].filter((it) => job.processes[it].parent === null),
      0,
    );
  }

  /** @param {number} place */
  isAlive(place) {
    return this.job.processes[place].start < this.time[1] && this.job.processes[place].lastEnd >= this.time[0];
  }

  /** @param {number} place */
  holdsPicked(place) {
    return place <= this.picked && this.picked < this.job.processes[place].treeEnd;
  }

  /** Those that have samples in the time. @param {import('./types.js').Span} span */
  threadsIn([first, end]) {
    const threads = [];
    for (let thread = first; thread < end; thread++) {
      const [run, runEnd] = runsIn(this.scene.layer, thread, ...this.time);
      if (run < runEnd) threads.push(thread);
    }
    return threads;
  }

  /** @param {Partial<Lane>} lane */
  add(lane) {
    this.lanes.push({ label: '', depth: 0, threads: [], bars: [], isPacked: false, thread: -1, toggle: null, ...lane });
  }

  /** @param {number[]} siblings @param {number} depth */
  addFamily(siblings, depth) {
    const { processes } = this.job;
    const alive = siblings.filter((it) => this.isAlive(it));
    const isBrief = (/** @type {number} */ it) =>
      processes[it].treeThreads[0] === processes[it].treeThreads[1] && !this.holdsPicked(it);
    const [brief, sampled] = [alive.filter(isBrief), alive.filter((it) => !isBrief(it))];
    const isCrowded =
      sampled.reduce((count, it) => count + this.aliveBefore[processes[it].treeEnd] - this.aliveBefore[it], 0) >
      MOST_LISTED;
    const packed = isCrowded ? this.pack(sampled) : [];
    const isPacked = isCrowded && packed.length * 2 < sampled.length;
    for (const [place, bars] of isPacked ? packed.entries() : []) {
      const threads = bars.flatMap((it) => this.threadsIn(processes[it].treeThreads));
      this.add({
        label: place === 0 ? counted(sampled.length, 'process', 'processes') : '',
        depth,
        threads,
        bars,
        isPacked,
      });
    }
    for (const place of sampled.filter((it) => !isPacked || this.holdsPicked(it))) {
      this.addProcess(place, depth, this.holdsPicked(place) || !isCrowded || sampled.length <= 4);
    }
    if (brief.length > 0)
      this.add({
        label: brief.length > 1 ? `${brief.length} too brief to sample` : processes[brief[0]].label,
        depth,
        bars: brief,
        isPacked: true,
      });
  }

  /** Puts each process in the first lane that is free. Gives up if they hardly share any. @param {number[]} siblings */
  pack(siblings) {
    const { processes } = this.job;
    /** @type {number[][]} */
    const lanes = [];
    for (const place of siblings.toSorted((a, b) => processes[a].start - processes[b].start)) {
      const free = lanes.find((it) => processes[it[it.length - 1]].lastEnd <= processes[place].start);
      if (free) free.push(place);
      else if (lanes.push([place]) > 500) return siblings.map((it) => [it]);
    }
    return lanes;
  }

  /** @param {number} place @param {number} depth @param {boolean} opensItself */
  addProcess(place, depth, opensItself) {
    const [process, key] = [this.job.processes[place], `p${place}`];
    const own = this.threadsIn(process.threads);
    const hasParts = own.length > 1 || process.children.some((it) => this.isAlive(it));
    const isOpen = hasParts && (opensItself && depth < DEEPEST_OPEN) !== this.toggled.has(key);
    this.add({
      label: process.label,
      depth,
      threads: isOpen ? own : this.threadsIn(process.treeThreads),
      bars: [place],
      toggle: hasParts ? { key, isOpen } : null,
    });
    if (!isOpen) return;
    // Beside children, threads that only wait say little.
    const least = process.children.length > 0 ? (this.time[1] - this.time[0]) * NOTABLY_BUSY : 0;
    if (own.length > 1) this.addThreads(own, `t${place}`, depth + 1, least);
    this.addFamily(process.children, depth + 1);
  }

  /**
   * Of many, the busiest get lanes of their own, if they run for more than `least`.
   * @param {number[]} threads @param {string} key @param {number} depth @param {number} least
   */
  addThreads(threads, key, depth, least) {
    const addEach = (/** @type {number[]} */ some, /** @type {number} */ at) => {
      for (const thread of some)
        this.add({ label: this.job.threads[thread].name, depth: at, threads: [thread], thread });
    };
    if (threads.length <= MOST_THREAD_LANES + 1) return addEach(threads, depth);
    const { layer, view } = this.scene;
    const ranked = threads.map((thread) => {
      let busy = thread === view.thread ? Infinity : 0;
      for (let [run, end] = runsIn(layer, thread, ...this.time); run < end; run++)
        busy += layer.runs.lengths[run] * [1, 1, 1e-6, 0][layer.doings[layer.runs.doings[run]].level];
      return { thread, busy };
    });
    const shown = new Set(
      ranked
        .filter((it) => it.busy > least)
        .sort((a, b) => b.busy - a.busy)
        .slice(0, MOST_THREAD_LANES)
        .map((it) => it.thread),
    );
    const [rest, isOpen] = [threads.filter((it) => !shown.has(it)), this.toggled.has(key)];
    addEach(
      threads.filter((it) => shown.has(it)),
      depth,
    );
    this.add({
      label: counted(rest.length, shown.size > 0 ? 'more thread' : 'thread'),
      depth,
      threads: rest,
      toggle: { key, isOpen },
    });
    if (isOpen) addEach(rest, depth + 1);
  }
}

/**
 * For each state and each pixel, how many of the threads are in that state on average.
 * @param {import('./types.js').Layer} layer @param {Iterable<number>} threads @param {import('./types.js').Span} time @param {number} width
 * @param {import('./types.js').View} [view] What it leaves out counts as `LEFT_OUT`.
 */
export function coverage(layer, threads, [from, to], width, view) {
  const { runs, doings } = layer;
  const steps = Array.from({ length: LEFT_OUT + 1 }, () => new Float64Array(width + 2));
  const scale = width / (to - from);
  const isShown = (/** @type {typeof doings[0]} */ it) =>
    !view || (MODES[view.mode][it.level] && (!view.wait || it.key === view.wait));
  const levels = Uint8Array.from(doings, (it) => (isShown(it) ? it.level : LEFT_OUT));
  for (const thread of threads) {
    for (let [run, end] = runsIn(layer, thread, from, to); run < end; run++) {
      const into = steps[levels[runs.doings[run]]];
      addStep(into, Math.max(0, runs.starts[run] - from) * scale, 1);
      addStep(into, (Math.min(to, runs.starts[run] + runs.lengths[run]) - from) * scale, -1);
    }
  }
  steps.forEach(accumulate);
  return steps;
}

/** Notes a change of level at a place, which may lie within a pixel. @param {Float64Array} steps @param {number} x @param {number} change */
export function addStep(steps, x, change) {
  const pixel = Math.floor(x);
  steps[pixel] += change * (1 - (x - pixel));
  steps[pixel + 1] += change * (x - pixel);
}

/** Turns steps into levels. @param {Float64Array} steps */
export function accumulate(steps) {
  for (let x = 1; x < steps.length; x++) steps[x] += steps[x - 1];
}
