// Shows the view that the address names, whenever that changes.
import { showControls, showHeading } from './controls.js';
import { blobOf, loadLayer, loadReport } from './data.js';
import { byId, hideTip } from './dom.js';
import { Flame } from './flame.js';
import { Overview } from './overview.js';
import { sum } from './sums.js';
import { showChanges, showFunctions, showProcesses, showWaits } from './tables.js';
import { Timeline } from './timeline.js';
import { fragmentOf, readView, selectionOf } from './view.js';

const PAUSE_MS = 30;

class Page {
  /** @param {import('./types.js').Report} report */
  constructor(report) {
    this.report = report;
    this.view = readView(report, location.hash);
    /** The latest that was shown whole. @type {import('./types.js').Scene | null} */
    this.summed = null;
    /** @type {(Overview | Timeline)[] | null} */
    this.timelines = null;
    /** @type {Flame | null} */
    this.flame = null;
    this.isDue = false;
    this.go = this.go.bind(this);
    showHeading(report, this.go);
    addEventListener('hashchange', () => {
      this.view = readView(report, location.hash);
      this.refresh();
    });
    addEventListener('resize', () => this.refresh());
    addEventListener('scroll', hideTip);
    matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => this.refresh());
  }

  /** @param {Partial<import('./types.js').View>} change @param {boolean} [isMinor] */
  go(change, isMinor) {
    const fragment = fragmentOf(this.report, { ...this.view, ...change });
    if (fragment === fragmentOf(this.report, this.view)) return;
    this.view = readView(this.report, fragment);
    this.refresh();
    try {
      history[isMinor ? 'replaceState' : 'pushState'](null, '', fragment);
    } catch {
      // A sandboxed frame has no history, and browsers limit how often it may change.
    }
  }

  /** Changes that come quicker than they can be drawn are drawn together. */
  refresh() {
    document.body.ariaBusy = 'true';
    if (this.isDue) return;
    this.isDue = true;
    setTimeout(() => {
      this.isDue = false;
      this.show().catch(showFailure);
    });
  }

  async show() {
    const { report, view, go } = this;
    const layer = await loadLayer(blobOf(report, view));
    if (view !== this.view) return;
    const { summed } = this;
    const isSummed = summed?.layer === layer && selectionOf(summed.view) === selectionOf(view);
    let sums = isSummed ? summed.sums : null;
    const scene = {
      report,
      layer,
      view,
      go,
      get sums() {
        return (sums ??= sum(report, layer, view));
      },
    };
    byId('status').hidden = true;
    byId('main').hidden = false;
    this.timelines ??= report.job?.threads.length
      ? [new Overview(scene, report.job), new Timeline(scene, report.job)]
      : [];
    for (const drawing of this.timelines) drawing.show(scene);
    // The timeline follows the wheel at once, and the rest when that has paused.
    if (summed && !isSummed) await new Promise((resume) => setTimeout(resume, PAUSE_MS));
    if (view !== this.view) return;
    this.summed = scene;
    showControls(scene);
    if (report.diff) showChanges(scene, report.diff.changes);
    showFunctions(scene);
    showWaits(scene);
    if (report.job) showProcesses(scene, report.job);
    (this.flame ??= new Flame(scene)).show(scene);
    document.body.ariaBusy = 'false';
  }
}

/** @param {unknown} error */
function showFailure(error) {
  byId('status').hidden = false;
  byId('status').textContent =
    `This page can't be shown (${error}). It needs the whole file, and a browser from 2023 or later.`;
  throw error;
}

loadReport()
  .then((report) => new Page(report).show())
  .catch(showFailure);
