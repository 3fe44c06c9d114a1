const assert = require('node:assert/strict');
const { test } = require('node:test');
const { HOSTILE_FUNCTION, HOSTILE_THREAD, newPage, serve, truth } = require('./common');

async function open(t, file, height = 1200) {
  const page = await newPage(t);
  await page.setViewportSize({ width: 1400, height });
  const surprises = [];
  page.on('pageerror', (error) => surprises.push(error.message));
  page.on('dialog', (dialog) => {
    if (dialog.type() !== 'prompt') surprises.push(dialog.message());
    return dialog.accept('^await_input ');
  });
  await page.goto(`${await serve(t, '.')}/${file}`);
  await page.waitForFunction(() => document.getElementById('frames').getAttribute('width') !== '1180');
  const titles = await page.locator('#frames title').allTextContents();
  const box = (name) => {
    const index = titles.findIndex((title) => title.startsWith(`${name} (`));
    assert.notEqual(index, -1, `no box for ${name}`);
    return page.locator('#frames > g').nth(index);
  };
  const colour = async (name) => (await box(name).locator('rect').getAttribute('fill')).match(/\d+/g).map(Number);
  return { page, box, colour, surprises };
}

test('the flame graph zooms, searches and keeps names as text', async (t) => {
  const { page, box, colour, surprises } = await open(t, 'p.svg');
  assert.match(await page.locator('#title').textContent(), /workload.*\(\d\.\d\d s\)/);
  assert.match(await page.locator('#legend').textContent(), /running.*waiting.*idle/);
  const [running, waiting] = [await colour('compute'), await colour('await_input')];
  assert.ok(running[0] > running[2] && waiting[0] < waiting[2], 'running is warm and waiting is cold');

  await page.locator('#search').click();
  const share = (100 * truth.periodsIn('await_input') / truth.total).toFixed(1);
  assert.equal(await page.locator('#matched').textContent(), `Matched: ${share}%`);

  await box(HOSTILE_FUNCTION).click();
  assert.equal(await box(HOSTILE_FUNCTION).locator('rect').getAttribute('width'), '100.0000%');
  assert.equal((await box(HOSTILE_FUNCTION).locator('text').textContent()).trim(), HOSTILE_FUNCTION);
  assert.equal((await box(HOSTILE_THREAD).locator('text').textContent()).trim(), HOSTILE_THREAD);
  assert.ok(await box('compute').isHidden());
  await page.locator('#unzoom').click();
  assert.ok(await box('compute').isVisible());

  assert.equal(await page.locator('script').count(), 2);
  assert.deepEqual(surprises, []);
});

test('a graph taller than the window opens on its base, under its heading', async (t) => {
  const { page, box } = await open(t, 'p.svg', 400);
  await page.waitForFunction(() => window.scrollY > 0 && document.getElementById('title').getBoundingClientRect().top > 0);
  for (const part of [box('main'), page.locator('#search'), page.locator('#legend')]) {
    const { y } = await part.boundingBox();
    assert.ok(y >= 0 && y < 400, `${part} is at ${y}`);
  }
});

test('the differential flame graph shows what vanished', async (t) => {
  const { box, colour, surprises } = await open(t, 'diff.svg');
  assert.match(await box('await_input').locator('title').textContent(), /to 0\.00%, -/);
  const [grown, vanished] = [await colour('compute'), await colour('await_input')];
  assert.ok(grown[0] > grown[1] && vanished[0] < vanished[1], 'grown is red and vanished is green');
  await box('await_input').click();
  assert.equal((await box('await_input').locator('text').textContent()).trim(), 'await_input');
  assert.deepEqual(surprises, []);
});
