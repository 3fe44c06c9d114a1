// The data that the Rust beside this folder writes, and what the scripts make of it. Only the type checker reads this.

/**
 * @typedef {object} Report
 * @property {string} command
 * @property {string | null} duration
 * @property {number | null} startedAt In Unix milliseconds.
 * @property {string[]} facts
 * @property {{text: string, view: Partial<View>}[]} findings
 * @property {string[]} warnings
 * @property {string[]} filters Options that the page can't undo.
 * @property {boolean} isTimed Otherwise amounts are counts, and not seconds.
 * @property {number[]} scales The amount of one period; in a diff, before and after.
 * @property {Partial<View>} start
 * @property {{frames: string, blame: boolean, blob: number}[]} layers
 * @property {Job | null} job
 * @property {{headlines: string[], hasFailed: boolean, changes: Change[]} | null} diff
 */

/** @typedef {{name: string, before: number, after: number, wait: string | null, isBeyondNoise: boolean}} Change */

/**
 * Times are in periods.
 * @typedef {object} Job
 * @property {number} begin
 * @property {number} end
 * @property {Process[]} processes Each is followed by its descendants.
 * @property {{process: number, tid: number, name: string}[]} threads In the order of their processes.
 * @property {Program[]} programs
 * @property {[number, number, string][]} marks
 * @property {string[]} notes
 * @property {[number, number, number][]} path The critical path: threads, each with a start and an end.
 */

/**
 * `linkProcesses` adds the last five.
 * @typedef {object} Process
 * @property {number | null} parent
 * @property {number} pid
 * @property {string} label
 * @property {string} command
 * @property {number} start
 * @property {number} end
 * @property {[number, number][]} memory Times, each with the resident kilobytes from then on.
 * @property {number[]} children
 * @property {number} treeEnd The process after its last descendant.
 * @property {number} lastEnd When it and its descendants have all ended.
 * @property {Span} threads Its own.
 * @property {Span} treeThreads With those of its descendants.
 */

/**
 * @typedef {object} Program
 * @property {number} process
 * @property {string} label
 * @property {number} start
 * @property {number} end
 * @property {number} wall In seconds, as are the next three.
 * @property {number} cpu
 * @property {number} queued
 * @property {number} waiting
 * @property {number | null} peak In bytes.
 */

/** @typedef {[number, number]} Span From the first up to the second. */

/** @typedef {{state: 'running' | 'queued' | 'waiting' | 'idle', what: string, who: string, callers: string[]}} Doing */

/**
 * @typedef {object} StoredLayer
 * @property {string[]} texts
 * @property {[number, number, number, number][]} frames Each as its kind, name, file and line.
 * @property {number[]} nodeParents
 * @property {number[]} nodeFrames
 * @property {Doing[]} doings
 * @property {{counts: number[], gaps: number[], lengths: number[], nodes: number[], doings: number[]}} runs
 * @property {string[]} notes
 */

/**
 * Every thread's time under one choice of stacks.
 * @typedef {object} Layer
 * @property {string[]} texts
 * @property {StoredLayer['frames']} frames
 * @property {Nodes} nodes
 * @property {(Doing & {level: number, key: string})[]} doings `level` is the place of its state in `STATES`.
 * @property {{firsts: number[], starts: Float64Array, lengths: number[], nodes: number[], doings: number[]}} runs
 *   `firsts` is by lane: a thread, or a side of a diff.
 * @property {string[]} notes
 */

/**
 * The call tree by function and line. Node 0 is the root, and a node's descendants follow it.
 * @typedef {object} Nodes
 * @property {number} count
 * @property {Int32Array} parents
 * @property {Int32Array} ends The node after its last descendant.
 * @property {Int32Array} frames
 * @property {Int32Array} names
 * @property {Uint8Array} kinds
 * @property {Int32Array} innermost The node that has the self time of a stack which ends here.
 * @property {Uint8Array} isBlamed It is another thread's, after a link.
 */

/**
 * All that the address's fragment keeps. -1 and the empty string stand for none.
 * @typedef {object} View
 * @property {string} mode
 * @property {boolean} blame
 * @property {string} frames
 * @property {boolean} critical
 * @property {boolean} inverted
 * @property {boolean} share
 * @property {number} from In seconds, as is `to`.
 * @property {number} to
 * @property {number} process
 * @property {number} thread
 * @property {string} wait A doing's key.
 * @property {string} name The function whose details are shown.
 * @property {string} zoom The keys of the names on the way to a box.
 * @property {string} search
 * @property {string} toggled Lanes that are open or closed against their default.
 * @property {string} sort
 */

/**
 * What a view keeps of a layer. `own` and `total` have `CHANNELS` amounts for each node.
 * @typedef {object} Sums
 * @property {Float64Array} own
 * @property {Float64Array} total
 * @property {Float64Array} byDoing
 * @property {Float64Array} byDoingBefore
 */

/**
 * @typedef {object} Scene
 * @property {Report} report
 * @property {Layer} layer
 * @property {View} view
 * @property {Sums} sums
 * @property {(change: Partial<View>, isMinor?: boolean) => void} go A minor change makes no entry for Back.
 */

/**
 * @typedef {object} Box
 * @property {number} name
 * @property {number} kind
 * @property {number} width
 * @property {number[]} amounts By channel.
 * @property {number[]} members The nodes that it stands for.
 * @property {number[]} leaves If it is inverted: where each member's stack ends.
 * @property {Box | null} parent
 * @property {Box[] | null} children Widest first, once they have been asked for.
 */

/**
 * @typedef {object} Lane
 * @property {string} label
 * @property {number} depth
 * @property {number[]} threads Those whose time it shows.
 * @property {number[]} bars The processes whose lives it shows.
 * @property {boolean} isPacked Its bars are several, and each includes its descendants.
 * @property {number} thread The one that it stands for, or -1.
 * @property {{key: string, isOpen: boolean} | null} toggle
 */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => number | string} value What it is sorted by.
 * @property {(row: Row) => (Node | string)[]} [cell]
 */

export {};
