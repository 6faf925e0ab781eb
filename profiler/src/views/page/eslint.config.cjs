// `cargo xtask test` installs these packages into its cache and points NODE_PATH there.
const js = require("@eslint/js");
const globals = require("globals");

// Names from containers must never be parsed as markup.
const markup = ["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }));

module.exports = [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: { eqeqeq: "error", "prefer-const": "error", "no-restricted-properties": ["error", ...markup] },
  },
  { files: ["tests/**"], languageOptions: { sourceType: "commonjs", globals: globals.node } },
];
