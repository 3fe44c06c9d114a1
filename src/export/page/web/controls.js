// The heading, and the controls that change the view.
import { KIND, blobOf } from './data.js';
import { button, byId, element, fill } from './dom.js';
import { CHANNEL, amountWith } from './sums.js';
import { ZOOM_TO_NAME, defaultView, fragmentOf, matcher, timeOf } from './view.js';
import { amount, duration, percent } from './words.js';

const MODE_LABELS = {
  wall: ['Wall', 'All time'],
  cpu: ['CPU', 'Time on a CPU, or queued for one'],
  oncpu: ['On CPU', 'Time on a CPU'],
  queued: ['Queued', 'Time waiting for a CPU'],
  blocked: ['Waiting', 'Time blocked'],
};
/** @type {Record<string, string[]>} */
const FRAME_LABELS = {
  mixed: ['Runtime', "The program's own frames, with the native code that they call"],
  all: ['All frames', "Every native frame, with the runtime's in their places"],
  native: ['Native', 'No runtime frames'],
};

/** What no view changes. @param {import('./types.js').Report} report @param {import('./types.js').Scene['go']} go */
export function showHeading(report, go) {
  document.body.classList.add(
    report.diff ? 'is-diff' : 'is-profile',
    report.job?.threads.length ? 'has-times' : 'has-no-times',
  );
  byId('command').textContent = byId('command').title = report.command;
  byId('duration').textContent = report.duration;
  const started = report.startedAt && new Date(report.startedAt).toISOString();
  byId('started').textContent = started ? `${started.slice(0, 10)} ${started.slice(11, 16)} UTC` : '';
  const filters = report.filters.length > 0 ? [`Only what ${report.filters.join(' ')} keeps`] : [];
  fill(
    byId('facts'),
    [...report.facts, ...filters].map((it) => element('li', '', it)),
  );
  fill(
    byId('warnings'),
    report.warnings.map((it) => element('li', '', ...withCode(it))),
  );
  fill(
    byId('findings'),
    report.findings.map(({ text, view }) => {
      const [link, target] = [
        element('a', '', element('span', '', ...withCode(text)), element('span', 'show', 'Show')),
        { ...defaultView(report), ...view, inverted: false, zoom: view.name ? ZOOM_TO_NAME : '' },
      ];
      link.href = fragmentOf(report, target);
      link.addEventListener('click', (event) => {
        if (event.ctrlKey || event.metaKey || event.shiftKey) return;
        event.preventDefault();
        go(target);
        byId(view.critical ? 'timeline-part' : 'flame-part').scrollIntoView();
      });
      return element('li', '', link);
    }),
  );
  fill(byId('verdict'), report.diff?.headlines.map((it) => element('p', '', it)) ?? []);
  byId('verdict').classList.toggle('failed', report.diff?.hasFailed ?? false);
  const input = /** @type {HTMLInputElement} */ (byId('search'));
  let isTyping = false;
  input.addEventListener('blur', () => (isTyping = false));
  input.addEventListener('input', () => {
    go({ search: input.value }, isTyping);
    isTyping = true;
  });
  document.addEventListener('keydown', (event) => {
    if (event.key !== '/' || event.target === input) return;
    event.preventDefault();
    input.focus();
  });
}

/** @param {string} text */
function withCode(text) {
  return text.split(/`([^`]*)`/).map((part, place) => (place % 2 ? element('code', '', part) : part));
}

/** @param {import('./types.js').Scene} scene */
export function showControls(scene) {
  const { report, view, go, layer, sums } = scene;
  const choice = (
    /** @type {string[]} */ [label, title],
    /** @type {boolean} */ isOn,
    /** @type {Partial<import('./types.js').View>} */ change,
  ) =>
    Object.assign(
      button(label, '', () => go(change), label),
      { title, ariaPressed: String(isOn) },
    );
  const group = (/** @type {string} */ label, /** @type {HTMLElement[]} */ choices) =>
    Object.assign(element('div', 'group', ...choices), { role: 'group', ariaLabel: label });
  const modes = Object.entries(MODE_LABELS).filter(
    ([mode]) => report.layers.length > 1 || !['oncpu', 'queued'].includes(mode) || mode === view.mode,
  );
  const frames = [...new Set(report.layers.map((it) => it.frames))];
  const canBlame = blobOf(report, { ...view, blame: true }) !== blobOf(report, { ...view, blame: false });
  fill(byId('switches'), [
    group(
      'Time',
      modes.map(([mode, words]) => choice(words, view.mode === mode, { mode })),
    ),
    group(
      'Blame',
      canBlame
        ? [
            choice(['Blame', 'Continue each wait with what the thread that it waits for was doing'], view.blame, {
              blame: !view.blame,
            }),
          ]
        : [],
    ),
    group(
      'Critical path',
      report.job?.path.length
        ? [
            choice(['Critical path', 'Keep only the work that decided when the job ended'], view.critical, {
              critical: !view.critical,
            }),
          ]
        : [],
    ),
    group(
      'Frames',
      frames.length > 1 ? frames.map((it) => choice(FRAME_LABELS[it], view.frames === it, { frames: it })) : [],
    ),
    group(
      'Measure',
      report.diff
        ? [
            choice(['Seconds', 'Compare times'], !view.share, { share: false }),
            choice(['Shares', "Compare shares of each side's total"], view.share, { share: true }),
          ]
        : [],
    ),
    ...chips(scene),
  ]);
  fill(byId('flame-switches'), [
    group(
      'Zoom',
      view.zoom
        ? [
            Object.assign(
              button('unzoom', '', () => go({ zoom: '' }), 'Reset zoom'),
              { title: 'Escape' },
            ),
          ]
        : [],
    ),
    group('Direction', [
      choice(['Invert', 'Merge stacks from their innermost frame outward'], view.inverted, {
        inverted: !view.inverted,
        zoom: '',
      }),
    ]),
  ]);
  const [whole, matches] = [sums.total[CHANNEL.time], matcher(view.search)];
  const unit = report.isTimed
    ? report.job && !view.critical && report.job.threads.length > 1
      ? ' of thread time'
      : ''
    : ' samples';
  byId('total').textContent = report.diff
    ? `${amount(scene, sums.total[CHANNEL.before])} → ${amount(scene, whole)}`
    : `${amount(scene, whole)}${unit}`;
  const broken = amountWith(scene, (node) => layer.nodes.kinds[node] === KIND.end);
  fill(
    byId('broken'),
    broken > 0
      ? [
          button(
            'broken',
            '',
            () => go({ search: '^\\[(truncated|unwind error)' }),
            `${broken < whole / 1000 ? '<0.1%' : percent(broken, whole)} cut or broken`,
          ),
        ]
      : [],
  );
  const isMatch = view.search ? layer.texts.map(matches) : [];
  const matched = view.search ? amountWith(scene, (node) => isMatch[layer.nodes.names[node]]) : 0;
  byId('matched').textContent = view.search && `${percent(matched, whole)}, ${amount(scene, matched)}`;
  /** @type {HTMLInputElement} */ (byId('search')).value = view.search;
  fill(
    byId('notes'),
    [...layer.notes, ...(report.job?.notes ?? [])].map((it) => element('li', '', it)),
  );
}

/** One for each thing that narrows the view. @param {import('./types.js').Scene} scene */
function chips(scene) {
  const {
    report: { job, scales },
    view,
    go,
    layer,
  } = scene;
  const [from, to] = timeOf(scene).map((it) => it * scales[0]);
  const [process, thread] = [job?.processes[view.process], job?.threads[view.thread]];
  /** @type {[string | false | undefined, Partial<import('./types.js').View>][]} */
  const all = [
    [view.from >= 0 && `${duration(to - from)} from ${duration(from)}`, { from: -1, to: -1 }],
    [process && `${process.label} (${process.pid})`, { process: -1 }],
    [thread && `${thread.name} (${thread.tid})`, { thread: -1 }],
    [view.wait && (layer.doings.find((it) => it.key === view.wait)?.what ?? 'a wait of other frames'), { wait: '' }],
  ];
  return all.flatMap(([text, change]) =>
    text
      ? [
          Object.assign(
            button(Object.keys(change)[0], 'chip', () => go(change), element('span', '', text)),
            { title: 'Remove this filter' },
          ),
        ]
      : [],
  );
}
