// The consumers that are command-line tools.
const assert = require('node:assert/strict');
const fs = require('node:fs');
const { test } = require('node:test');
const { HOSTILE_THREAD, MEMORY_BYTES, PERIOD_MS, fold, run, truth } = require('./common');

const pprof = (...args) => run('go', ['tool', 'pprof', '-symbolize=none', ...args, 'p.pb.gz']);

test('pprof shows every stack', () => {
  const traces = pprof('-traces', '-sample_index=samples').split(/^-+\+-+\n/m).slice(1, -1);
  const samples = traces.map((trace) => {
    const lines = trace.trimEnd().split('\n').filter((line) => line[10] !== ':');
    const frames = lines.map((line) => line.slice(13).replace(/ \(inline\)$/, ''));
    return [frames.reverse(), parseInt(lines[0], 10)];
  });
  assert.deepEqual(fold(samples), truth.stacks);
});

test('pprof has times, labels, lines and build ids', () => {
  const shown = (...args) => Number(pprof('-top', '-unit=ms', '-nodefraction=0', ...args).match(/accounting for (\d+)/)[1]);
  assert.equal(shown(), truth.total * PERIOD_MS);
  assert.equal(shown('-sample_index=cpu'), shown('-tagfocus=state=running'));
  assert.equal(shown('-sample_index=cpu', '-focus=^mix$'), truth.periodsIn('mix') * PERIOD_MS);
  assert.ok(pprof('-tags').includes(HOSTILE_THREAD));
  assert.match(pprof('-top', '-lines'), /mix \S*workload\.c:\d+ \(inline\)/);
  assert.match(pprof('-top'), /^File: workload\nBuild ID: 0123456789abcdef$/m);
});

test("Sysprof's library reads every stack, mark and counter", () => {
  const records = run('./read_syscap', ['p.syscap']).trimEnd().split('\n').map((line) => line.split('\t'));
  const all = (kind) => records.filter((record) => record[0] === kind).map((record) => record.slice(1));
  const names = new Map(all('name'));
  const samples = all('sample').map((addresses) => addresses.map((address) => names.get(address)));
  assert.ok(samples.some((frames) => frames[0] === HOSTILE_THREAD));
  assert.deepEqual(fold(samples.map((frames) => [frames.filter((it) => it !== HOSTILE_THREAD), 1])), truth.stacks);
  assert.ok(all('process').flat().includes('workload'));
  assert.ok(new Map(all('mark')).get('warm-up') >= 8e8);
  const memory = new Map(all('counter')).get('Resident memory');
  assert.ok(all('value').some(([id, value]) => id === memory && value >= MEMORY_BYTES));
});

test('llvm-symbolizer names the backtraces of the markup', () => {
  const args = ['--filter-markup', '--debug-file-directory=debug'];
  const text = run('llvm-symbolizer-19', args, { input: fs.readFileSync('p.markup'), stdio: 'pipe' });
  const samples = text.split(/^sample /m).slice(1);
  for (const name of ['compute', 'mix', 'await_input', 'descend']) {
    const holding = samples.filter((sample) => new RegExp(` ${name} \\S*workload\\.c:\\d+`).test(sample));
    const periods = holding.reduce((sum, sample) => sum + Number(sample.match(/periods=(\d+)/)[1]), 0);
    assert.equal(periods, truth.periodsIn(name), name);
  }
});
