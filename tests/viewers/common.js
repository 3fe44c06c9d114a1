// Tests run in the folder where scripts/test-viewers has recorded the workload.
const { execFileSync } = require('node:child_process');
const fs = require('node:fs');
const http = require('node:http');
const path = require('node:path');
const { chromium } = require('playwright-core');

const PERIOD_MS = 10;
const HOSTILE_THREAD = '<b>&"\';\\x1b[2J\\x0a]]>';
const HOSTILE_FUNCTION = '</title><script>alert(1)</script>&amp;[u8; 2]\\x07';
const MEMORY_BYTES = 32 << 20;

function run(command, args, options = {}) {
  return execFileSync(command, args, { encoding: 'utf8', timeout: 120_000, maxBuffer: 1 << 28, ...options });
}

/** Sums [frames, count] pairs by stack, as the folded format spells it. */
function fold(samples) {
  const stacks = {};
  for (const [frames, count] of samples) {
    const stack = frames.map((frame) => frame.replaceAll(';', ':')).join(';');
    stacks[stack] = (stacks[stack] ?? 0) + count;
  }
  return stacks;
}

const recorded = fs.readFileSync('plain.folded', 'utf8').trim().split('\n').map((line) => {
  const [, stack, count] = line.match(/^(.*) (\d+)$/);
  return [stack.split(';'), Number(count)];
});

/** What every viewer must agree with: the folded stacks, without group frames. */
const truth = {
  stacks: fold(recorded),
  total: recorded.reduce((sum, [, count]) => sum + count, 0),
  periodsIn(name) {
    const periods = recorded.reduce((sum, [frames, count]) => sum + (frames.includes(name) ? count : 0), 0);
    if (periods === 0) throw new Error(`the recording has no ${name}`);
    return periods;
  },
};

/** Serves a folder on loopback, with some paths replaced, until the test ends. */
async function serve(test, folder, replaced = {}) {
  const types = { '.html': 'text/html', '.js': 'text/javascript', '.css': 'text/css', '.wasm': 'application/wasm', '.svg': 'image/svg+xml' };
  const server = http.createServer((request, response) => {
    const name = new URL(request.url, 'http://localhost').pathname.replace(/\/$/, '/index.html');
    const file = path.join(folder, name);
    const body = replaced[name] ?? (fs.existsSync(file) ? fs.readFileSync(file) : null);
    response.writeHead(body === null ? 404 : 200, { 'Content-Type': types[path.extname(name)] ?? 'text/plain' });
    response.end(body);
  });
  await new Promise((listening) => server.listen(0, '127.0.0.1', listening));
  test.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** A Chromium that can reach only loopback. */
function launch() {
  const args = ['--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1', '--no-proxy-server', '--enable-unsafe-swiftshader'];
  return chromium.launch({ executablePath: '/usr/bin/chromium', args });
}

async function newPage(test) {
  const browser = await launch();
  test.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1400, height: 1000 } });
  page.setDefaultTimeout(90_000);
  return page;
}

module.exports = { PERIOD_MS, HOSTILE_THREAD, HOSTILE_FUNCTION, MEMORY_BYTES, run, fold, truth, serve, launch, newPage };
