// Sums what a view keeps: by node, by function and by process.
import { KIND, runsIn } from './data.js';
import { MODES, lanesOf, timeOf } from './view.js';

/** A node's amounts. `cause` is the time for which the innermost frame ran, which under blame is another thread's. */
export const CHANNEL = { time: 0, before: 1, running: 2, cause: 3, idle: 4 };
export const CHANNELS = 5;

/** @typedef {{name: string, self: number, total: number, selfBefore: number, totalBefore: number}} Tally */

/**
 * @param {import('./types.js').Report} report @param {import('./types.js').Layer} layer @param {import('./types.js').View} view
 * @returns {import('./types.js').Sums}
 */
export function sum(report, layer, view) {
  const [{ runs, nodes, doings }, [from, to], [firstLane, laneEnd]] = [
    layer,
    timeOf({ report, view }),
    lanesOf({ report, view }),
  ];
  const own = new Float64Array(nodes.count * CHANNELS);
  const [byDoing, byDoingBefore] = [new Float64Array(doings.length), new Float64Array(doings.length)];
  const isPicked = Uint8Array.from(doings, (it) => Number(!view.wait || it.key === view.wait));
  const levels = Int8Array.from(doings, (it) => (MODES[view.mode][it.level] ? it.level : -1));
  const add = (/** @type {number} */ lane, /** @type {number} */ start, /** @type {number} */ end) => {
    const isBefore = report.diff !== null && lane === 0;
    const [first, last] = runsIn(layer, lane, start, end);
    for (let run = first; run < last; run++) {
      const doing = runs.doings[run];
      const level = levels[doing];
      if (level < 0) continue;
      const periods = Math.min(end, runs.starts[run] + runs.lengths[run]) - Math.max(start, runs.starts[run]);
      (isBefore ? byDoingBefore : byDoing)[doing] += periods;
      if (!isPicked[doing]) continue;
      const at = runs.nodes[run] * CHANNELS;
      own[at + (isBefore ? CHANNEL.before : CHANNEL.time)] += periods;
      if (level < 2) own[at + CHANNEL.running] += periods;
      if (nodes.kinds[runs.nodes[run]] !== KIND.wait) own[at + CHANNEL.cause] += periods;
      if (level === 3) own[at + CHANNEL.idle] += periods;
    }
  };
  for (let lane = firstLane; !view.critical && lane < laneEnd; lane++) add(lane, from, to);
  for (const [lane, start, end] of view.critical ? (report.job?.path ?? []) : []) {
    if (lane >= firstLane && lane < laneEnd && start < to && end > from)
      add(lane, Math.max(start, from), Math.min(end, to));
  }
  const total = own.slice();
  for (let node = nodes.count - 1; node > 0; node--) {
    for (let channel = 0; channel < CHANNELS; channel++)
      total[nodes.parents[node] * CHANNELS + channel] += total[node * CHANNELS + channel];
  }
  // Whole periods add up exactly, so they become seconds or shares last.
  const scale = view.share ? 100 / (total[CHANNEL.time] || 1) : report.scales[report.scales.length - 1];
  const scaleBefore = view.share ? 100 / (total[CHANNEL.before] || 1) : report.scales[0];
  for (let channel = 0; channel < CHANNELS; channel++) {
    const factor = channel === CHANNEL.before ? scaleBefore : scale;
    for (let at = channel; at < own.length; at += CHANNELS) {
      own[at] *= factor;
      total[at] *= factor;
    }
  }
  return {
    own,
    total,
    byDoing: byDoing.map((it) => it * scale),
    byDoingBefore: byDoingBefore.map((it) => it * scaleBefore),
  };
}

/**
 * Sums nodes by a number that `classOf` gives them, or not if that is -1. A node within another of its class counts once.
 * @param {import('./types.js').Scene} scene @param {(node: number) => number} classOf @param {(id: number) => string} nameOf
 */
function tally({ layer: { nodes }, sums: { own, total } }, classOf, nameOf) {
  /** @type {Map<number, Tally & {coveredUntil: number}>} */
  const tallies = new Map();
  /** @type {(Tally | undefined)[]} */
  const byNode = new Array(nodes.count);
  for (let node = 1; node < nodes.count; node++) {
    const at = node * CHANNELS;
    if (total[at] + total[at + CHANNEL.before] === 0) {
      node = nodes.ends[node] - 1;
      continue;
    }
    const id = classOf(node);
    if (id >= 0) {
      let it = tallies.get(id);
      if (!it)
        tallies.set(id, (it = { name: nameOf(id), self: 0, total: 0, selfBefore: 0, totalBefore: 0, coveredUntil: 0 }));
      byNode[node] = it;
      if (node >= it.coveredUntil) {
        it.coveredUntil = nodes.ends[node];
        it.total += total[at];
        it.totalBefore += total[at + CHANNEL.before];
      }
    }
    const innermost = byNode[nodes.innermost[node]];
    if (innermost) {
      innermost.self += own[at];
      innermost.selfBefore += own[at + CHANNEL.before];
    }
  }
  return /** @type {Tally[]} */ ([...tallies.values()]);
}

/** A stack that has no function counts under its last marker. @param {import('./types.js').Scene} scene */
export function functionsOf(scene) {
  const { nodes, texts } = scene.layer;
  const nameOf = (/** @type {number} */ id) => texts[id];
  const isCode = (/** @type {number} */ node) => nodes.kinds[node] === KIND.code;
  const markers = tally(
    scene,
    (node) => (!isCode(node) && nodes.innermost[node] === node ? nodes.names[node] : -1),
    nameOf,
  );
  return [
    ...tally(scene, (node) => (isCode(node) ? nodes.names[node] : -1), nameOf),
    ...markers
      .filter((it) => it.self + it.selfBefore > 0)
      .map((it) => ({ ...it, total: it.self, totalBefore: it.selfBefore })),
  ];
}

/** @param {import('./types.js').Scene} scene @param {string} name */
export function relativesOf(scene, name) {
  const { nodes, texts, frames } = scene.layer;
  const [id, nameOf] = [texts.indexOf(name, 1), (/** @type {number} */ it) => texts[it] || '[no caller]'];
  const isIt = (/** @type {number} */ node) => nodes.names[node] === id && nodes.kinds[node] !== KIND.group;
  return {
    own: tally(scene, (node) => (isIt(node) ? id : -1), nameOf).at(0),
    callers: tally(scene, (node) => (isIt(node) ? nodes.names[nodes.parents[node]] : -1), nameOf),
    callees: tally(scene, (node) => (isIt(nodes.parents[node]) ? nodes.names[node] : -1), nameOf),
    lines: tally(
      scene,
      (node) => (isIt(node) && frames[nodes.frames[node]][3] > 0 ? nodes.frames[node] : -1),
      (it) => `${texts[frames[it][2]]}:${frames[it][3]}`,
    ),
  };
}

/** The amount of the stacks that have such a node. @param {import('./types.js').Scene} scene @param {(node: number) => boolean} test */
export function amountWith(scene, test) {
  return (
    tally(
      scene,
      (node) => (test(node) ? 0 : -1),
      () => '',
    ).at(0)?.total ?? 0
  );
}

/** The programs that the view has picked, cut to its time. @param {import('./types.js').Scene} scene @param {import('./types.js').Job} job */
export function programsOf(scene, job) {
  const { view, layer, report } = scene;
  const [from, to] = timeOf(scene);
  const first = view.thread >= 0 ? job.threads[view.thread].process : Math.max(0, view.process);
  const last = view.thread >= 0 ? first + 1 : (job.processes[view.process]?.treeEnd ?? Infinity);
  const picked = job.programs.filter(
    (it) => it.process >= first && it.process < last && it.start < to && it.end > from,
  );
  return picked.map((program) => {
    if (program.start >= from && program.end <= to) return program;
    const [start, end, [firstThread, threadEnd]] = [
      Math.max(from, program.start),
      Math.min(to, program.end),
      job.processes[program.process].threads,
    ];
    /** @type {import('./types.js').Span[][]} */
    const byLevel = [[], [], [], []];
    for (let thread = firstThread; thread < threadEnd; thread++) {
      for (let [run, runEnd] = runsIn(layer, thread, start, end); run < runEnd; run++) {
        const begin = layer.runs.starts[run];
        byLevel[layer.doings[layer.runs.doings[run]].level].push([
          Math.max(start, begin),
          Math.min(end, begin + layer.runs.lengths[run]),
        ]);
      }
    }
    const [cpu, queued] = byLevel.map(
      (spans) => spans.reduce((length, it) => length + it[1] - it[0], 0) * report.scales[0],
    );
    const [wall, running] = [byLevel.flat(), byLevel.slice(0, 2).flat()].map((it) => covered(it) * report.scales[0]);
    return { ...program, wall, cpu, queued, waiting: wall - running };
  });
}

/** @param {import('./types.js').Span[]} spans */
function covered(spans) {
  let [length, reached] = [0, 0];
  for (const [start, end] of spans.sort((a, b) => a[0] - b[0])) {
    length += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  return length;
}
