// A table that sorts by any column, and shows its first rows.
import { search } from './data.js';
import { button, byId, element, fill } from './dom.js';

/** By table, how many rows have been asked for. @type {Map<string, number>} */
const rowLimits = new Map();

/**
 * The view's `sort` has a word for each table that was sorted: its id, then + or -, then a column.
 * @template Row
 * @param {import('./types.js').Scene} scene @param {string} id
 * @param {object} table
 * @param {import('./types.js').Column<Row>[]} table.columns
 * @param {Row[]} table.rows
 * @param {number} table.usual The column that it is sorted by at first, downward.
 * @param {string} table.empty What it says without rows.
 * @param {number} [table.limit]
 * @param {(row: Row) => string} [table.classOf]
 */
export function showTable(scene, id, table) {
  const { columns, rows } = table;
  if (rows.length === 0) return fill(byId(id), [element('p', 'empty', table.empty)]);
  const words = scene.view.sort.split('.').filter(Boolean);
  const order = words.find((it) => it.startsWith(id))?.slice(id.length);
  const sorted = order && columns[Number(order.slice(1))] ? Number(order.slice(1)) : table.usual;
  const [isUp, limit] = [order?.startsWith('+') ?? false, rowLimits.get(id) ?? table.limit ?? 15];
  const classes = columns.map((it) => (typeof it.value(rows[0]) === 'number' ? 'number' : 'text'));
  const headings = columns.map((column, place) => {
    const goesUp = place === sorted ? !isUp : classes[place] === 'text';
    const sort = [...words.filter((it) => !it.startsWith(id)), `${id}${goesUp ? '+' : '-'}${place}`].join('.');
    const heading = element(
      'th',
      classes[place],
      button(column.title, '', () => scene.go({ sort }, true), column.title),
    );
    if (place === sorted) heading.ariaSort = isUp ? 'ascending' : 'descending';
    return heading;
  });
  const body = firstRows(rows, columns[sorted].value, isUp, limit).map((row) => {
    const cells = columns.map((it, place) =>
      element('td', classes[place], ...(it.cell?.(row) ?? [String(it.value(row))])),
    );
    return element('tr', table.classOf?.(row) ?? '', ...cells);
  });
  const showMore = () => {
    rowLimits.set(id, limit + Math.min(2 * limit, 1000));
    showTable(scene, id, table);
  };
  const more = rows.length > limit ? [button('more', 'more', showMore, `Show more of ${rows.length}`)] : [];
  fill(byId(id), [
    element('table', '', element('thead', '', element('tr', '', ...headings)), element('tbody', '', ...body)),
    ...more,
  ]);
}

/**
 * Sorts no more than it must, since most of a long table is never seen. Equal rows keep their order.
 * @template Row @param {Row[]} rows @param {(row: Row) => number | string} keyOfRow @param {boolean} isUp @param {number} limit
 */
function firstRows(rows, keyOfRow, isUp, limit) {
  /** @type {Row[]} */
  const first = [];
  for (const row of rows) {
    const key = keyOfRow(row);
    const precedes = (/** @type {number} */ place) =>
      isUp ? key < keyOfRow(first[place]) : key > keyOfRow(first[place]);
    if (first.length === limit && !precedes(limit - 1)) continue;
    first.splice(search(0, first.length, precedes), 0, row);
    first.length = Math.min(first.length, limit);
  }
  return first;
}
