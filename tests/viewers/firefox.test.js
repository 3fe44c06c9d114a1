const assert = require('node:assert/strict');
const path = require('node:path');
const { test } = require('node:test');
const { HOSTILE_THREAD, run, serve, truth } = require('./common');

test('the Firefox Profiler shows totals, lines, marks and counters', async (t) => {
  const script = require.resolve('@firefox-devtools/profiler-cli/dist/profiler-cli.js');
  const env = { ...process.env, PROFILER_CLI_SESSION_DIR: path.resolve('firefox-session') };
  const cli = (...args) => run(process.execPath, [script, ...args], { env });
  const ask = (...args) => JSON.parse(cli(...args, '--json'));
  // The daemon outlives even a failed load.
  t.after(() => cli('stop', '--all'));
  cli('load', 'p.firefox.json.gz', '--symbol-server', await serve(t, 'no-symbols'));

  const { threads } = ask('thread', 'list');
  assert.deepEqual(threads.map((thread) => thread.name).sort(), [HOSTILE_THREAD, 'workload']);
  const main = threads.find((thread) => thread.name === 'workload');
  const { functions } = ask('thread', 'functions', '--thread', main.threadHandle);
  const named = (name) => functions.find((it) => it.name === name);
  for (const name of ['compute', 'mix', 'await_input', 'descend', '[truncated]']) {
    assert.equal(named(name).totalSamples, truth.periodsIn(name), name);
  }
  assert.match(cli('function', 'info', named('compute').functionHandle), /workload/);
  assert.match(cli('thread', 'markers', '--thread', main.threadHandle), /warm-up/);
  const memory = ask('counter', 'list').counters.find((counter) => counter.name === 'Resident memory');
  assert.equal(memory.graphType, 'line-accumulated');
});
