const assert = require('node:assert/strict');
const fs = require('node:fs');
const { pathToFileURL } = require('node:url');
const { after, before, test } = require('node:test');
const { HOSTILE_FUNCTION, HOSTILE_THREAD, launch, run, truth } = require('./common');

const WAITS = `${process.env.FIXTURES}/captures/v1-waits.sampler`;
const THREADS = `${process.env.FIXTURES}/captures/v1-x86_64.sampler`;
const PYTHON = `${process.env.FIXTURES}/captures/v1-python.sampler`;
const sampler = (...words) => run(process.env.SAMPLER, [...words, '-q']);

let browser;
before(async () => {
  browser = await launch();
});
after(() => browser.close());

/** Writes a page and opens it as a file. Any error, dialog or request fails the test. */
async function open(t, command, { fragment = '', ...options } = {}) {
  sampler(...command, '-o', 'page.html');
  const page = await browser.newPage({ viewport: { width: 1400, height: 1400 }, ...options });
  const surprises = [];
  page.on('pageerror', (error) => surprises.push(error.stack));
  page.on('console', (message) => message.type() === 'error' && surprises.push(message.text()));
  page.on('dialog', (dialog) => surprises.push(dialog.message()));
  page.on('request', (request) => request.isNavigationRequest() || surprises.push(request.url()));
  t.after(async () => {
    await page.close();
    assert.deepEqual(surprises, []);
  });
  await page.goto(pathToFileURL('page.html') + fragment);
  const settle = () => page.waitForSelector('body[aria-busy=false]');
  await settle();
  const it = {
    page,
    surprises,
    settle,
    text: (selector) => page.locator(selector).innerText(),
    view: () => Object.fromEntries(new URLSearchParams(new URL(page.url()).hash.slice(1))),
    click: (name, within = 'body') => page.locator(within).getByRole('button', { name, exact: true }).first().click().then(settle),
    async keys(selector, ...keys) {
      await page.locator(selector).focus();
      for (const key of keys) await page.keyboard.press(key).then(settle);
    },
    /** The text of each cell. */
    async rows(id) {
      while (await page.locator(`#${id} .more`).count()) await page.locator(`#${id} .more`).click();
      return page.$$eval(`#${id} tbody tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));
    },
    /** Moves the mouse down a canvas, at a part of its width, until the tooltip matches. */
    async pointAt(id, part, pattern) {
      await page.locator(`#${id}`).scrollIntoViewIfNeeded();
      const box = await page.locator(`#${id} canvas`).boundingBox();
      for (let y = 10; y < box.height; y += 20) {
        await page.mouse.move(box.x + box.width * part, box.y + y);
        if ((await page.locator('#tip').isVisible()) && pattern.test(await it.text('#tip'))) return;
      }
      assert.fail(`nothing in ${id} matches ${pattern}`);
    },
    press: () => page.mouse.down().then(() => page.mouse.up()).then(settle),
    async drag(id, from, to) {
      const box = await page.locator(`#${id} canvas`).boundingBox();
      await page.mouse.move(box.x + box.width * from, box.y + 30);
      await page.mouse.down();
      await page.mouse.move(box.x + box.width * to, box.y + 30, { steps: 3 });
      await page.mouse.up().then(settle);
    },
    async back() {
      const changed = page.evaluate(() => new Promise((done) => addEventListener('hashchange', () => done(), { once: true })));
      await page.evaluate(() => history.back());
      await changed.then(settle);
    },
  };
  return it;
}

/** Each row of the text report's tables must be in the page's. */
async function assertAgrees(it, inputs, options) {
  const text = sampler('report', ...inputs, ...options, '-f', 'text');
  const section = (title) => (text.split('\n\n').find((part) => part.startsWith(title)) ?? '').split('\n').slice(1).filter(Boolean);
  const squeeze = (line) => line.trim().replace(/\s+/g, ' ');
  const has = (rows, line) => assert.ok(rows.includes(squeeze(line)), `${options.join(' ')}: ${line} is not among\n${rows.join('\n')}`);
  const functions = (await it.rows('functions')).map((row) => squeeze(row.join(' ')));
  const listed = [...section('Top functions by self').slice(1), ...section('Top functions by total').slice(1)];
  assert.ok(listed.length > 0, text);
  for (const line of listed) has(functions, line);
  for (const [title, id] of [['Top waits', 'waits'], ['Idle threads', 'idlers']]) {
    const waits = (await it.rows(id)).map(([time, who, what]) => squeeze(`${time} ${who}: ${what}`));
    for (const line of section(title).filter((row) => !/^ +in /.test(row))) has(waits, line);
  }
  if (options.includes('--thread')) return;
  const processes = (await it.rows('processes')).map((row) => squeeze(row.join(' ')));
  for (const line of section('Processes').slice(1).filter((row) => !row.startsWith('and '))) has(processes, line);
}

test('its numbers are the text report\'s in each mode, with blame and on the critical path', async (t) => {
  const it = await open(t, ['report', WAITS]);
  await assertAgrees(it, [WAITS], []);
  for (const [label, mode] of [['CPU', 'cpu'], ['On CPU', 'oncpu'], ['Waiting', 'blocked'], ['Wall', 'wall']]) {
    await it.click(label, 'nav');
    await assertAgrees(it, [WAITS], ['--mode', mode]);
  }
  await it.click('Blame');
  await assertAgrees(it, [WAITS], ['--blame']);
  await it.click('Critical path');
  await assertAgrees(it, [WAITS], ['--blame', '--critical-path']);
});

test('it opens in the view that was asked for, and switches between runtime and native frames', async (t) => {
  const it = await open(t, ['report', PYTHON, '--mode', 'blocked', '--group-by', 'pid']);
  await assertAgrees(it, [PYTHON], ['--mode', 'blocked', '--group-by', 'pid']);
  await it.click('Wall', 'nav');
  assert.match(await it.text('#functions'), /\.py\)/);
  await it.click('Native');
  await assertAgrees(it, [PYTHON], ['--frames', 'native', '--group-by', 'pid']);
  assert.doesNotMatch(await it.text('#functions'), /\.py\)/);
});

test('several captures lie end to end', async (t) => {
  await assertAgrees(await open(t, ['report', WAITS, 'p.sampler']), [WAITS, 'p.sampler'], []);
});

test('dragging narrows the rest, Back undoes it, and the address can be sent', async (t) => {
  const it = await open(t, ['report', WAITS]);
  const totals = [await it.text('#total')];
  for (const id of ['overview', 'lanes']) {
    await it.drag(id, 0.35, 0.8);
    await assertAgrees(it, [WAITS], ['--from', it.view().from, '--to', it.view().to]);
    assert.ok(!totals.includes(await it.text('#total')));
    totals.push(await it.text('#total'));
    await it.page.evaluate(() => scrollTo(0, 0));
  }
  const sent = await open(t, ['report', WAITS], { fragment: new URL(it.page.url()).hash });
  assert.equal(await sent.text('#total'), totals.pop());
  while (totals.length > 0) {
    await it.back();
    assert.equal(await it.text('#total'), totals.pop());
  }
});

test('picking a thread, a process or a wait narrows the rest', async (t) => {
  // Not a fresh recording: there a tick can fall before a thread has the name that --thread asks for.
  const it = await open(t, ['report', THREADS]);
  const whole = await it.text('#total');
  await it.pointAt('lanes', 0.5, /^guard/);
  await it.press();
  await assertAgrees(it, [THREADS], ['--thread', 'guard']);
  await it.page.locator('.chip').click().then(it.settle);
  assert.equal(await it.text('#total'), whole);

  const [[time, , what]] = await it.rows('waits');
  await it.click(what, '#waits');
  assert.ok((await it.text('#total')).startsWith(time.split('% ')[1]));

  const job = await open(t, ['report', WAITS]);
  const [[wall, , , , , pid, command]] = await job.rows('processes');
  await job.click(command, '#processes');
  assert.deepEqual((await job.rows('processes')).map((row) => [row[0], row[5]])[0], [wall, pid]);
  assert.equal(await job.text('.chip'), `${command} (${pid})`);
});

test('the timeline shows command lines, states, marks and memory', async (t) => {
  const it = await open(t, ['report', 'p.sampler']);
  await it.pointAt('lanes', 0.7, /workload marks[^]*Waiting: poll[^]*await_input/);
  await it.pointAt('lanes', 0.1, /^<b>/);
  await it.pointAt('overview', 0.7, /on a CPU[^]*\d\d MB resident/);
  await it.pointAt('lanes', 0.25, /^warm-up/);
  await it.press();
  assert.ok(it.view().to - it.view().from >= 0.79);
  assert.doesNotMatch(await it.text('#functions'), /descend/);
});

test('the flame graph zooms, searches and inverts, and a function shows its relatives', async (t) => {
  const it = await open(t, ['report', 'p.sampler']);
  await it.pointAt('flame', 0.05, /^await_input/);
  await it.press();
  await it.pointAt('flame', 0.98, /^await_input/);
  assert.equal(await it.text('#details-name'), 'await_input');
  const names = async (id) => (await it.rows(id)).map((row) => row[1]);
  assert.deepEqual(await names('callers'), ['main']);
  assert.match((await names('callees')).join(), /poll/);
  assert.deepEqual(await names('lines'), ['viewers/workload.c:31']);
  await it.click('Reset zoom');
  assert.equal(it.view().zoom, undefined);

  await it.page.keyboard.press('/');
  await it.page.keyboard.type('^await_in').then(it.settle);
  assert.ok(Math.abs(parseFloat(await it.text('#matched')) - (100 * truth.periodsIn('await_input')) / truth.total) < 0.06);
  assert.deepEqual((await it.rows('functions')).map((row) => row[2]), ['await_input']);

  await it.click('Invert');
  await it.keys('#flame', 'ArrowDown', 'ArrowDown');
  assert.match(await it.text('#tip'), /^\[blocked: poll\]/);
});

test('a finding leads to its evidence', async (t) => {
  const it = await open(t, ['report', WAITS]);
  sampler('report', WAITS, '-o', 'waits.txt', '--stats', 'stats.json');
  const { findings } = JSON.parse(fs.readFileSync('stats.json'));
  assert.deepEqual(await it.page.locator('#findings a span:first-child').allTextContents(), findings.map(({ text }) => text.replaceAll('`', '')));
  const place = findings.findIndex((finding) => finding.function && ['stage', 'lock', 'peer', 'handoff'].includes(finding.kind));
  await it.page.locator('#findings a').nth(place).click().then(it.settle);
  assert.equal(it.view().blame, '1');
  assert.equal(await it.text('#details-name'), findings[place].function);
  await it.pointAt('flame', 0.98, new RegExp(`^${findings[place].function}\n`));
});

test('the keyboard reaches everything', async (t) => {
  const it = await open(t, ['report', 'p.sampler']);
  await it.keys('#lanes', '+');
  const { from } = it.view();
  await it.keys('#lanes', 'ArrowRight');
  assert.ok(Number(it.view().from) > Number(from));
  await it.keys('#lanes', 'Escape', 'ArrowDown', 'ArrowDown', 'Enter');
  assert.deepEqual(it.view(), { thread: '0' });
  await it.keys('#lanes', 'Escape', 'ArrowUp', ' ', 'ArrowDown');
  assert.match(await it.text('#tip'), /^workload marks/);

  await it.keys('#flame', 'ArrowDown', 'ArrowDown', 'ArrowDown', 'Enter');
  assert.equal(it.view().zoom.split('.').length, 2);
  await it.keys('#flame', 'Backspace');
  assert.equal(it.view().zoom.split('.').length, 1);

  await it.keys('#functions th:last-child button', 'Enter');
  const names = (await it.rows('functions')).map((row) => row[2]);
  assert.deepEqual(names, names.toSorted());
  await it.keys('#functions th:last-child button', 'Enter', 'Enter', 'Enter');
  assert.deepEqual((await it.rows('functions')).map((row) => row[2]), names.toReversed());
});

test('names stay text, the network is forbidden, and broken stacks show', async (t) => {
  const it = await open(t, ['report', 'p.sampler'], { fragment: '#process=1e9&mode=constructor&from=x&search=(&zoom=..&sort=waits-99' });
  await it.page.locator('#search').fill('').then(it.settle);
  assert.ok((await it.rows('functions')).some((row) => row[2] === HOSTILE_FUNCTION));
  assert.ok((await it.text('main')).includes(HOSTILE_THREAD));
  assert.match(await it.text('#warnings'), /were cut at 50 frames/);
  assert.match(await it.text('#broken'), /% cut or broken/);
  assert.deepEqual(it.surprises, []);
  assert.equal(await it.page.evaluate(() => fetch('http://127.0.0.1:9/').catch(() => 'refused')), 'refused');
  assert.match(it.surprises.splice(0).join(), /Content Security Policy/);
});

test('it is dark when asked, and fits a narrow window', async (t) => {
  const it = await open(t, ['report', WAITS], { colorScheme: 'dark', viewport: { width: 360, height: 800 } });
  assert.equal(await it.page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), true);
  const brightness = () => it.page.evaluate(() => document.querySelector('#flame canvas').getContext('2d').getImageData(200, 8, 1, 1).data[0]);
  assert.ok((await brightness()) < 100);
  await it.page.emulateMedia({ colorScheme: 'light' });
  await it.page.waitForFunction(() => document.querySelector('#flame canvas').getContext('2d').getImageData(200, 8, 1, 1).data[0] > 200);
});

test('folded stacks have no timeline, and an empty profile says so', async (t) => {
  const it = await open(t, ['report', 'plain.folded']);
  assert.ok(await it.page.locator('#timeline-part').isHidden());
  assert.equal(await it.text('#total'), `${truth.total} samples`);
  fs.writeFileSync('empty.folded', '');
  sampler('run', '--paused', '-o', 'empty.sampler', '--', 'true');
  for (const file of ['empty.folded', 'empty.sampler']) {
    const empty = await open(t, ['report', file]);
    assert.match(await empty.text('#warnings'), /holds no samples/);
    assert.match(await empty.text('#functions'), /No function/);
  }
});

test('perf script text gets a timeline', async (t) => {
  const file = `${process.env.FIXTURES}/imports/perf-dwarf.txt.gz`;
  const it = await open(t, ['report', file]);
  await assertAgrees(it, [file], []);
  await it.pointAt('lanes', 0.1, /^request/);
});

test('a diff shows seconds and a differential flame graph', async (t) => {
  fs.writeFileSync('before.folded', 'main;query 100\nmain;render 100\n');
  fs.writeFileSync('after.folded', 'main;query 250\nmain;render 50\n');
  const it = await open(t, ['diff', 'before.folded', 'after.folded']);
  assert.match(await it.text('#verdict'), /from 2\.00 s to 3\.00 s[^]*query/);
  assert.deepEqual((await it.rows('changes')).map((row) => row.slice(0, 4)), [
    ['+1.50 s', '1.00 s', '2.50 s', 'query'],
    ['−500 ms', '1.00 s', '500 ms', 'render'],
  ]);
  await it.pointAt('flame', 0.9, /^render\n1\.00 s before, 500 ms after/);
  const pixel = (part) => it.page.$eval('#flame canvas', (canvas, at) => [...canvas.getContext('2d').getImageData(canvas.width * at, 50, 1, 1).data], part);
  const [grown, shrunk] = [await pixel(0.5), await pixel(0.95)];
  assert.ok(grown[0] > grown[2] && shrunk[0] < shrunk[2], 'grown is warm and shrunk is cold');
  await it.click('Shares');
  await it.pointAt('flame', 0.9, /^render\n50\.0% before, 16\.7% after/);
});
