// scripts/lint-page installs these, and finds them through NODE_PATH.
const js = require('@eslint/js');
const globals = require('globals');

module.exports = [
  js.configs.recommended,
  { files: ['src/**/*.js'], languageOptions: { globals: globals.browser } },
  { files: ['src/export/flame.js'], languageOptions: { sourceType: 'script' } },
  // Tests hand functions to the browser.
  { files: ['tests/**/*.js'], languageOptions: { sourceType: 'commonjs', globals: { ...globals.node, ...globals.browser } } },
];
