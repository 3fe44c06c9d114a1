// The flame graph's boxes: nodes merged by name, from the root or from the leaves. Only those that are drawn are made.
import { KIND } from './data.js';
import { CHANNEL, CHANNELS } from './sums.js';
import { ZOOM_TO_NAME } from './view.js';
import { keyOf } from './words.js';

/** @typedef {import('./types.js').Box} Box */

/** @param {import('./types.js').Scene} scene @returns {Box} */
export function rootBox({ layer, sums: { own, total }, view }) {
  const leaves = [];
  for (let node = 1; view.inverted && node < layer.nodes.count; node++) {
    if (own[node * CHANNELS] + own[node * CHANNELS + CHANNEL.before] > 0) leaves.push(node);
  }
  const [amounts, members] = [[...total.subarray(0, CHANNELS)], view.inverted ? leaves : [0]];
  return {
    name: 0,
    kind: KIND.group,
    width: amounts[CHANNEL.time] + amounts[CHANNEL.before],
    amounts,
    members,
    leaves,
    parent: null,
    children: null,
  };
}

/** @param {import('./types.js').Scene} scene @param {Box} box */
export function childrenOf({ layer: { nodes }, sums, view }, box) {
  if (box.children) return box.children;
  /** @type {Map<number, Box>} */
  const byName = new Map();
  const amounts = view.inverted ? sums.own : sums.total;
  const add = (/** @type {number} */ node, /** @type {number} */ source) => {
    const at = source * CHANNELS;
    const width = amounts[at] + amounts[at + CHANNEL.before];
    if (node === 0 || width === 0) return;
    let child = byName.get(nodes.names[node]);
    if (!child) {
      child = {
        name: nodes.names[node],
        kind: nodes.kinds[node],
        width: 0,
        amounts: Array(CHANNELS).fill(0),
        members: [],
        leaves: [],
        parent: box,
        children: null,
      };
      byName.set(child.name, child);
    }
    child.width += width;
    child.members.push(node);
    if (view.inverted) child.leaves.push(source);
    child.amounts[CHANNEL.time] += amounts[at];
    child.amounts[CHANNEL.before] += amounts[at + CHANNEL.before];
    child.amounts[CHANNEL.idle] += amounts[at + CHANNEL.idle];
    child.amounts[CHANNEL.running] += amounts[at + (nodes.isBlamed[node] ? CHANNEL.cause : CHANNEL.running)];
  };
  for (const [place, member] of box.members.entries()) {
    if (view.inverted) add(box.parent ? nodes.parents[member] : member, box.leaves[place]);
    else for (let node = member + 1; node < nodes.ends[member]; node = nodes.ends[node]) add(node, node);
  }
  // Idle threads go last, however many they are.
  const isIdle = (/** @type {Box} */ it) => Number(it.amounts[CHANNEL.idle] >= it.width);
  box.children = [...byName.values()].sort((a, b) => isIdle(a) - isIdle(b) || b.width - a.width || a.name - b.name);
  return box.children;
}

/** The box that a view is zoomed to, or the nearest to it that there is. @param {import('./types.js').Scene} scene @param {Box} root */
export function zoomedBox(scene, root) {
  let box = root;
  for (const key of scene.view.zoom === ZOOM_TO_NAME ? keysToName(scene) : scene.view.zoom.split('.')) {
    const child = childrenOf(scene, box).find((it) => keyOf(scene.layer.texts[it.name]) === key);
    if (!child) break;
    box = child;
  }
  return box;
}

/** The way to the widest call of the view's function; under blame, to one that follows a link. @param {import('./types.js').Scene} scene */
function keysToName({ layer: { nodes, texts }, sums: { total }, view }) {
  const name = texts.indexOf(view.name, 1);
  const keys = [];
  const weight = (/** @type {number} */ node) => total[node * CHANNELS] * (nodes.isBlamed[node] ? 2 : 1);
  let best = 0;
  for (let node = 1; node < nodes.count; node++) {
    if (nodes.names[node] === name && nodes.kinds[node] === KIND.code && (best === 0 || weight(node) > weight(best)))
      best = node;
  }
  for (let node = best; node > 0; node = nodes.parents[node]) keys.push(keyOf(texts[nodes.names[node]]));
  return keys.reverse();
}

/** From the root. @param {Box} box */
export function ancestryOf(box) {
  const boxes = [box];
  for (let it = box.parent; it; it = it.parent) boxes.push(it);
  return boxes.reverse();
}

/** @param {import('./types.js').Scene} scene @param {Box} box */
export function zoomTo({ layer }, box) {
  return ancestryOf(box)
    .slice(1)
    .map((it) => keyOf(layer.texts[it.name]))
    .join('.');
}
