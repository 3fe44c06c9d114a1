// The view, and how the address's fragment spells it.

/** The zoom that shows the view's function, wherever it is. */
export const ZOOM_TO_NAME = 'name';

/** By mode, whether it shows each of `STATES`. @type {Record<string, boolean[]>} */
export const MODES = {
  wall: [true, true, true, true],
  cpu: [true, true, false, false],
  oncpu: [true, false, false, false],
  queued: [false, true, false, false],
  blocked: [false, false, true, true],
};

/** @param {import('./types.js').Report} report @returns {import('./types.js').View} */
export function defaultView(report) {
  return {
    mode: 'wall',
    blame: false,
    frames: 'mixed',
    critical: false,
    inverted: false,
    share: false,
    from: -1,
    to: -1,
    process: -1,
    thread: -1,
    wait: '',
    name: '',
    zoom: '',
    search: '',
    toggled: '',
    sort: '',
    ...report.start,
  };
}

/** Anything that doesn't fit this report is left at its default. @param {import('./types.js').Report} report @param {string} fragment */
export function readView(report, fragment) {
  const [given, usual] = [new URLSearchParams(fragment.slice(1)), defaultView(report)];
  const entries = Object.entries(usual).map(([key, value]) => {
    const text = given.get(key);
    if (text === null || typeof value === 'string') return [key, text ?? value];
    return [key, typeof value === 'boolean' ? text === '1' : Number.isFinite(Number(text)) ? Number(text) : value];
  });
  /** @type {import('./types.js').View} */
  const view = Object.fromEntries(entries);
  if (!Object.hasOwn(MODES, view.mode)) view.mode = usual.mode;
  if (!report.layers.some((it) => it.frames === view.frames)) view.frames = usual.frames;
  if (!report.job?.processes[view.process]) view.process = -1;
  if (!report.job?.threads[view.thread]) view.thread = -1;
  if (!report.job || view.from < 0 || view.to <= view.from) [view.from, view.to] = [-1, -1];
  view.critical &&= Boolean(report.job?.path.length);
  view.share &&= report.diff !== null;
  return view;
}

/** @param {import('./types.js').Report} report @param {import('./types.js').View} view */
export function fragmentOf(report, view) {
  const usual = new Map(Object.entries(defaultView(report)));
  const changed = Object.entries(view).filter(([key, value]) => value !== usual.get(key));
  return `#${new URLSearchParams(changed.map(([key, value]) => [key, String(typeof value === 'boolean' ? Number(value) : value)]))}`;
}

/** It is the same for two views that keep the same samples. @param {import('./types.js').View} view */
export function selectionOf({ mode, critical, share, from, to, process, thread, wait }) {
  return [mode, critical, share, from, to, process, thread, wait].join();
}

/** In whole periods. @param {{report: import('./types.js').Report, view: import('./types.js').View}} scene @returns {import('./types.js').Span} */
export function timeOf({ report: { job, scales }, view }) {
  if (!job) return [0, Infinity];
  const end = Math.max(job.end, job.begin + 1);
  if (view.from < 0) return [job.begin, end];
  const from = Math.min(Math.max(job.begin, Math.round(view.from / scales[0])), end - 1);
  return [from, Math.max(Math.min(end, Math.round(view.to / scales[0])), from + 1)];
}

/** The change of view that selects a time, moved to lie within the job. @param {import('./types.js').Report} report @param {number} from @param {number} to */
export function selecting({ job, scales }, from, to) {
  const length = Math.max(1, Math.round(to) - Math.round(from));
  if (!job || length >= job.end - job.begin) return { from: -1, to: -1 };
  const start = Math.min(Math.max(job.begin, Math.round(from)), job.end - length);
  const seconds = (/** @type {number} */ periods) => Number((periods * scales[0]).toFixed(6));
  return { from: seconds(start), to: seconds(start + length) };
}

/** @param {{report: import('./types.js').Report, view: import('./types.js').View}} scene @returns {import('./types.js').Span} */
export function lanesOf({ report: { job, scales }, view }) {
  if (view.thread >= 0) return [view.thread, view.thread + 1];
  return job?.processes[view.process]?.treeThreads ?? [0, job ? job.threads.length : scales.length];
}

/** A name matches if it holds the text, or if the text is a regular expression that matches it. @param {string} text */
export function matcher(text) {
  const lower = text.toLowerCase();
  let pattern = /$^/;
  try {
    pattern = new RegExp(text, 'i');
  } catch {
    // It is plain text, such as `operator(`.
  }
  return (/** @type {string} */ name) => name.toLowerCase().includes(lower) || pattern.test(name);
}

/** Adds a word to a list of them, or takes it out. @param {string} list @param {string} word */
export function toggledIn(list, word) {
  const words = list.split('.').filter(Boolean);
  return (words.includes(word) ? words.filter((it) => it !== word) : [...words, word]).join('.');
}
