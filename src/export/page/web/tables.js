// The tables of changes, functions, waits and processes, and one function's details.
import { button, byId, element } from './dom.js';
import { CHANNEL, functionsOf, programsOf, relativesOf } from './sums.js';
import { showTable } from './table.js';
import { matcher } from './view.js';
import { amount, duration, percent, signed, size } from './words.js';

/** @typedef {import('./types.js').Scene} TableScene */

/** The functions of the latest sums, which outlast many changes of view. @type {WeakMap<object, import('./sums.js').Tally[]>} */
const functionsBySums = new WeakMap();

/** @param {number} part @param {string} className @param {...(Node | string)} children */
function bar(part, className, ...children) {
  const made = element('span', `bar ${className}`, ...children);
  made.style.setProperty('--part', `${(100 * Math.min(1, part || 0)).toFixed(1)}%`);
  return made;
}

/** @template Row @param {TableScene} scene @param {string} title @param {(row: Row) => number} value @returns {import('./types.js').Column<Row>} */
function amountColumn(scene, title, value, className = '') {
  const whole = scene.sums.total[CHANNEL.time];
  const cell = (/** @type {Row} */ row) => [
    bar(
      value(row) / whole,
      className,
      element('span', 'share', percent(value(row), whole)),
      ' ',
      element('span', 'amount', amount(scene, value(row))),
    ),
  ];
  return { title, value, cell };
}

/**
 * @template Row @param {TableScene} scene @param {string} title @param {(row: Row) => number[]} sides Before and after.
 * @returns {import('./types.js').Column<Row>[]}
 */
function changeColumns(scene, title, sides) {
  const value = (/** @type {Row} */ row) => sides(row)[1] - sides(row)[0];
  const whole = Math.max(scene.sums.total[CHANNEL.time], scene.sums.total[CHANNEL.before]);
  return [
    {
      title,
      value,
      cell: (row) => [bar(Math.abs(value(row)) / whole, value(row) > 0 ? 'grew' : 'shrank', signed(scene, value(row)))],
    },
    ...['Before', 'After'].map((it, side) => ({
      title: it,
      value: (/** @type {Row} */ row) => sides(row)[side],
      cell: (/** @type {Row} */ row) => [amount(scene, sides(row)[side])],
    })),
  ];
}

/** @template {{name: string}} Row @param {TableScene} scene @param {string} title @returns {import('./types.js').Column<Row>} */
function nameColumn(scene, title) {
  return {
    title,
    value: (row) => row.name,
    cell: ({ name }) => [nameButton(name, name, () => scene.go({ name: name === scene.view.name ? '' : name }))],
  };
}

/** @param {string} key @param {string} text @param {() => void} press */
function nameButton(key, text, press) {
  const made = button(key, 'name', press, text.slice(0, 1000));
  made.title = made.textContent ?? '';
  return made;
}

/** @param {TableScene} scene @param {import('./types.js').Change[]} rows */
export function showChanges(scene, rows) {
  const inSeconds = { ...scene, view: { ...scene.view, share: false } };
  /** @type {import('./types.js').Column<import('./types.js').Change>[]} */
  const columns = [
    ...changeColumns(inSeconds, 'Change', (/** @type {import('./types.js').Change} */ it) => [it.before, it.after]),
    nameColumn(scene, 'Function'),
    {
      title: 'Remark',
      value: (it) =>
        [it.wait && `waits in ${it.wait}`, !it.isBeyondNoise && 'within the noise'].filter(Boolean).join('; '),
    },
  ];
  showTable(scene, 'changes', {
    columns,
    rows,
    usual: 0,
    empty: 'Nothing changed.',
    classOf: (it) => (it.name === scene.view.name ? 'picked' : ''),
  });
}

/** @param {TableScene} scene */
export function showFunctions(scene) {
  const all = functionsBySums.get(scene.sums) ?? functionsOf(scene).sort((a, b) => b.total - a.total);
  functionsBySums.set(scene.sums, all);
  const matches = matcher(scene.view.search);
  /** @type {import('./types.js').Column<import('./sums.js').Tally>[]} */
  const amounts = scene.report.diff
    ? [
        changeColumns(scene, 'Self', (/** @type {import('./sums.js').Tally} */ it) => [it.selfBefore, it.self])[0],
        ...changeColumns(scene, 'Total', (/** @type {import('./sums.js').Tally} */ it) => [it.totalBefore, it.total]),
      ]
    : [amountColumn(scene, 'Self', (it) => it.self), amountColumn(scene, 'Total', (it) => it.total)];
  showTable(scene, 'functions', {
    columns: [...amounts, nameColumn(scene, 'Function')],
    rows: scene.view.search ? all.filter((it) => matches(it.name)) : all,
    usual: 0,
    empty: 'No function in this view.',
    classOf: (it) => (it.name === scene.view.name ? 'picked' : ''),
  });
  const found = scene.report.diff?.changes[0]?.name ?? scene.report.findings[0]?.view.name;
  const hottest = all.find((it) => it.name === found) ?? all.reduce((a, b) => (b.self > a.self ? b : a), all[0]);
  showDetails(scene, scene.view.name || hottest?.name);
}

/** @param {TableScene} scene @param {string | undefined} name */
function showDetails(scene, name) {
  byId('details').hidden = name === undefined;
  const { own, callers, callees, lines } = relativesOf(scene, name ?? '');
  byId('details-name').textContent = name ?? '';
  byId('details-time').textContent = !own
    ? 'Not in this view.'
    : scene.report.diff
      ? `${amount(scene, own.totalBefore)} before, ${amount(scene, own.total)} after`
      : `${amount(scene, own.total)} in all, ${amount(scene, own.self)} in itself`;
  /** @type {import('./types.js').Column<import('./sums.js').Tally>} */
  const total = scene.report.diff
    ? changeColumns(scene, 'Change', (/** @type {import('./sums.js').Tally} */ it) => [it.totalBefore, it.total])[0]
    : amountColumn(scene, 'Time', (it) => it.total);
  /** @type {import('./types.js').Column<import('./sums.js').Tally>} */
  const line = {
    title: 'Hottest lines',
    value: (it) => it.name,
    cell: (it) => [Object.assign(element('span', 'name', it.name.split('/').slice(-2).join('/')), { title: it.name })],
  };
  showTable(scene, 'callers', {
    columns: [total, nameColumn(scene, 'Called by')],
    rows: callers,
    usual: 0,
    limit: 4,
    empty: '',
  });
  showTable(scene, 'callees', {
    columns: [total, nameColumn(scene, 'Calls')],
    rows: callees,
    usual: 0,
    limit: 4,
    empty: 'It calls nothing.',
  });
  showTable(scene, 'lines', { columns: [total, line], rows: lines, usual: 0, limit: 4, empty: 'No lines are known.' });
}

/** @param {TableScene} scene */
export function showWaits(scene) {
  const { layer, sums, view, report } = scene;
  const all = [...layer.doings.keys()]
    .filter((place) => layer.doings[place].what && sums.byDoing[place] + sums.byDoingBefore[place] > 0)
    .map((place) => ({ ...layer.doings[place], time: sums.byDoing[place], before: sums.byDoingBefore[place] }));
  /** @type {import('./types.js').Column<typeof all[0]>[]} */
  const columns = [
    ...(report.diff
      ? changeColumns(scene, 'Change', (/** @type {typeof all[0]} */ it) => [it.before, it.time])
      : [amountColumn(scene, 'Time', (/** @type {typeof all[0]} */ it) => it.time, 'waits')]),
    { title: 'Who', value: (it) => it.who },
    {
      title: 'Waited for',
      value: (it) => it.what,
      cell: (it) => [nameButton(it.key, it.what, () => scene.go({ wait: it.key === view.wait ? '' : it.key }))],
    },
    { title: 'Where', value: (it) => it.callers.join(' ← ') },
  ];
  // On the critical path, a timer holds the job up as any other wait does.
  const isIdle = (/** @type {typeof all[0]} */ it) => it.state === 'idle' && !view.critical;
  const classOf = (/** @type {typeof all[0]} */ it) => (it.key === view.wait ? 'picked' : '');
  showTable(scene, 'waits', {
    columns,
    rows: all.filter((it) => !isIdle(it)),
    usual: 0,
    limit: 10,
    empty: 'No wait in this view.',
    classOf,
  });
  showTable(scene, 'idlers', { columns, rows: all.filter(isIdle), usual: 0, limit: 3, empty: '', classOf });
  byId('idlers-part').hidden = !all.some(isIdle);
}

/** @param {TableScene} scene @param {import('./types.js').Job} job */
export function showProcesses(scene, job) {
  /** @typedef {import('./types.js').Program} Row */
  const time = (/** @type {string} */ title, /** @type {(row: Row) => number} */ value) => ({
    title,
    value,
    cell: (/** @type {Row} */ it) => [duration(value(it))],
  });
  const command = (/** @type {Row} */ { process, label, start }) => {
    const made = nameButton(`${process} ${start}`, label, () =>
      scene.go({ thread: -1, process: process === scene.view.process ? -1 : process }),
    );
    return [Object.assign(made, { title: job.processes[process].command || label })];
  };
  /** @type {import('./types.js').Column<Row>[]} */
  const columns = [
    time('Wall', (it) => it.wall),
    time('On CPU', (it) => it.cpu),
    time('Queued', (it) => it.queued),
    time('Waiting', (it) => it.waiting),
    { title: 'Memory', value: (it) => it.peak ?? 0, cell: (it) => [it.peak === null ? '-' : size(it.peak)] },
    { title: 'Pid', value: (it) => job.processes[it.process].pid },
    { title: 'Command', value: (it) => it.label, cell: command },
  ];
  showTable(scene, 'processes', {
    columns,
    rows: programsOf(scene, job),
    usual: 1,
    limit: 10,
    empty: 'No process in this view.',
    classOf: (it) => (it.process === scene.view.process ? 'picked' : ''),
  });
}
