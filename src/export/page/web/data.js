// Unpacks the page's data. A layer is unpacked when it is first shown.
import { keyOf } from './words.js';

export const KIND = { code: 0, group: 1, wait: 2, end: 3, marker: 4 };
export const STATES = ['running', 'queued', 'waiting', 'idle'];

/** @type {Map<number, Promise<import('./types.js').Layer>>} */
const unpackedLayers = new Map();

/** @param {number} place Counted from the end if it is negative. */
async function unpack(place) {
  const text = atob([...document.querySelectorAll('.blob')].at(place)?.textContent ?? '');
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const packed = new ReadableStream({
    start(controller) {
      controller.enqueue(bytes);
      controller.close();
    },
  });
  return new Response(packed.pipeThrough(new DecompressionStream('gzip'))).json();
}

export async function loadReport() {
  /** @type {import('./types.js').Report} */
  const report = await unpack(-1);
  if (report.job) linkProcesses(report.job);
  return report;
}

/** @param {import('./types.js').Job} job */
function linkProcesses({ processes, threads }) {
  let thread = 0;
  for (const [place, process] of processes.entries()) {
    const first = thread;
    while (threads[thread]?.process === place) thread++;
    process.threads = [first, thread];
    process.treeThreads = [first, thread];
    process.children = [];
    process.treeEnd = place + 1;
    process.lastEnd = process.end;
    if (process.parent !== null) processes[process.parent].children.push(place);
  }
  for (const process of processes.toReversed()) {
    if (process.parent === null) continue;
    const parent = processes[process.parent];
    parent.treeEnd = Math.max(parent.treeEnd, process.treeEnd);
    parent.lastEnd = Math.max(parent.lastEnd, process.lastEnd);
    parent.treeThreads[1] = Math.max(parent.treeThreads[1], process.treeThreads[1]);
  }
}

/** @param {import('./types.js').Report} report @param {{frames: string, blame: boolean}} choice */
export function blobOf({ layers }, { frames, blame }) {
  const alike = layers.filter((it) => it.frames === frames);
  return (alike.find((it) => it.blame === blame) ?? alike[0] ?? layers[0]).blob;
}

/** @param {number} blob */
export function loadLayer(blob) {
  const layer = unpackedLayers.get(blob) ?? unpack(blob).then(expand);
  unpackedLayers.set(blob, layer);
  return layer;
}

/** @param {import('./types.js').StoredLayer} stored @returns {import('./types.js').Layer} */
function expand(stored) {
  const { counts, gaps, lengths, nodes, doings } = stored.runs;
  const [firsts, starts] = [[0], new Float64Array(lengths.length)];
  for (const count of counts) {
    const first = firsts[firsts.length - 1];
    for (let run = first, end = 0; run < first + count; end = starts[run] + lengths[run++])
      starts[run] = end + gaps[run];
    firsts.push(first + count);
  }
  return {
    texts: stored.texts,
    frames: stored.frames,
    nodes: expandNodes(stored),
    doings: stored.doings.map((it) => ({
      ...it,
      level: STATES.indexOf(it.state),
      key: keyOf([it.state, it.who, it.what, ...it.callers].join('\n')),
    })),
    runs: { firsts, starts, lengths, nodes, doings },
    notes: stored.notes,
  };
}

/** @param {import('./types.js').StoredLayer} stored @returns {import('./types.js').Nodes} */
function expandNodes(stored) {
  const count = stored.nodeFrames.length + 1;
  const [parents, ends, frames, names, innermost] = Array.from({ length: 5 }, () => new Int32Array(count));
  const [kinds, isBlamed] = [new Uint8Array(count).fill(KIND.group), new Uint8Array(count)];
  for (let node = 1; node < count; node++) {
    const parent = node - stored.nodeParents[node - 1];
    const frame = stored.frames[stored.nodeFrames[node - 1]];
    parents[node] = parent;
    frames[node] = stored.nodeFrames[node - 1];
    kinds[node] = frame[0];
    names[node] = frame[1];
    innermost[node] = kinds[node] !== KIND.code && kinds[innermost[parent]] === KIND.code ? innermost[parent] : node;
    isBlamed[node] = isBlamed[parent] | Number(kinds[parent] === KIND.wait);
  }
  for (let node = count - 1; node >= 0; node--) {
    ends[node] = Math.max(ends[node], node + 1);
    ends[parents[node]] = Math.max(ends[parents[node]], ends[node]);
  }
  return { count, parents, ends, frames, names, kinds, innermost, isBlamed };
}

/**
 * The runs of a lane that reach into a time.
 * @param {import('./types.js').Layer} layer @param {number} lane @param {number} from @param {number} to
 * @returns {import('./types.js').Span}
 */
export function runsIn({ runs: { firsts, starts, lengths } }, lane, from, to) {
  const last = firsts[lane + 1] ?? 0;
  const begin = firsts[lane] ?? 0;
  // So it is for nearly all of a build's thousands of lanes.
  if (begin === last || starts[begin] >= to || starts[last - 1] + lengths[last - 1] <= from) return [begin, begin];
  if (starts[begin] >= from && starts[last - 1] < to) return [begin, last];
  const first = search(begin, last, (run) => starts[run] + lengths[run] > from);
  return [first, search(first, last, (run) => starts[run] >= to)];
}

/** The first that passes, if all after it do too. @param {number} low @param {number} high @param {(place: number) => boolean} test */
export function search(low, high, test) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
