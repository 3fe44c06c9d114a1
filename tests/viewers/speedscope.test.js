const assert = require('node:assert/strict');
const fs = require('node:fs');
const path = require('node:path');
const { test } = require('node:test');
const Ajv = require('ajv');
const { PERIOD_MS, newPage, serve, truth } = require('./common');

const release = path.join(path.dirname(require.resolve('speedscope/package.json')), 'dist/release');

test('the speedscope file fits its schema', () => {
  const schema = require(path.join(release, 'file-format-schema.json'));
  const ajv = new Ajv({ strict: false, validateSchema: false });
  assert.ok(ajv.validate(schema, JSON.parse(fs.readFileSync('p.speedscope.json'))), ajv.errorsText());
});

for (const file of ['p.speedscope.json', 'p.trace.json']) {
  test(`speedscope shows the totals of ${file}`, async (t) => {
    const page = await newPage(t);
    const site = await serve(t, release, { [`/${file}`]: fs.readFileSync(file) });
    await page.goto(`${site}/#profileURL=${site}/${file}&view=sandwich`);
    for (const name of ['compute', 'mix', 'await_input', 'descend']) {
      const row = page.locator('tr', { has: page.getByText(name, { exact: true }) });
      const [, number, unit] = (await row.innerText()).match(/([\d.]+)(m?s)/);
      assert.equal(Math.round(number * (unit === 's' ? 1000 : 1)), truth.periodsIn(name) * PERIOD_MS, name);
    }
  });
}
