// Plays the scene that its first argument names, for as many seconds of CPU time as the second gives. The third is the addon.
//
// Before and after that it prints a line and waits for one, like the gates of `common.h`.

const fs = require("node:fs");
const v8 = require("node:v8");
const vm = require("node:vm");
const { Worker, isMainThread, workerData } = require("node:worker_threads");
const { Cart, spin } = require("./shop/cart.js");

const [scene, seconds, library] = isMainThread ? process.argv.slice(2) : workerData;
const addon = { exports: {} };

function cpu_seconds() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}

function repeat(work) {
  for (const end = cpu_seconds() + Number(seconds); cpu_seconds() < end;) {
    work();
  }
}

function split() {
  const cart = new Cart();
  repeat(() => cart.checkout());
}

function compare() {
  return spin(2000);
}

function sort_numbers() {
  addon.exports.callBack(compare);
}

function callback() {
  repeat(sort_numbers);
}

function mark_0() {
  return spin(2000);
}

function mark_1() {
  return spin(2000);
}

function mark_2() {
  return spin(2000);
}

// Each script is dropped before long, and its function calls the mark that its number gives. Code is moved meanwhile.
function churn() {
  v8.setFlagsFromString("--expose-gc");
  const collect = vm.runInNewContext("gc");
  let number = 100000;
  repeat(() => {
    const source = `return function made_${++number}() { return mark() + 1; }`;
    const made = vm.compileFunction(source, ["mark"], { filename: `made_${number}.js` })(
      [mark_0, mark_1, mark_2][number % 3],
    );
    for (let turn = 0; turn < 12; turn++) made();
    if (number % 8 === 0) collect();
  });
}

function descend(depth) {
  return depth > 1 ? descend(depth - 1) : split();
}

function deep() {
  descend(500);
}

function größe() {
  return 合計();
}

function 合計() {
  return 𠮷野家();
}

function 𠮷野家() {
  return spin(2000);
}

function unicode() {
  repeat(größe);
}

function wait_for_stock() {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
}

function block() {
  for (let turn = 0; turn < 20; turn++) wait_for_stock();
}

function spoil() {
  addon.exports.spoil(spoil, Number(seconds), parseInt(process.versions.node) < 22 ? 3 : 4);
}

function victim() {
  spoil();
}

function corrupt() {
  victim();
}

function anonymous() {
  const calls = [
    () => spin(3000), // first arrow
    () => spin(1000), // second arrow
  ];
  repeat(() => calls.map((call) => call()));
}

function matching() {
  const text = "ab".repeat(50000);
  repeat(() => text.replace(/(a|b)*c|./, ""));
}

// Small functions call each other through built-ins, so that many samples are in code with no frame of its own.
function area(shape) {
  return shape.width * 2;
}

function measure(shapes) {
  let sum = 0;
  for (const shape of shapes) sum += Reflect.apply(area, null, [shape]) + String(shape.width).length;
  return sum;
}

function brief() {
  const shapes = Array.from({ length: 2000 }, (_, index) => ({ [`side${index % 50}`]: 1, width: index }));
  repeat(() => measure(shapes));
}

const rates = { vat: 1 };

function levy(isLast) {
  // All code that relies on the member is thrown away, while it is still on the stack.
  if (isLast) {
    rates.vat = 1.5;
    split();
  }
}

function price(isLast) {
  return (globalThis.levy(isLast) ?? 0) + rates.vat;
}

function invoice(isLast) {
  return price(isLast) + 1;
}

// It needs --allow-natives-syntax.
function deoptimised(compile = "OptimizeFunctionOnNextCall") {
  const order = (name, ...targets) => targets.forEach(new Function("target", `%${name}(target)`));
  globalThis.levy = levy;
  order("NeverOptimizeFunction", levy);
  order("PrepareFunctionForOptimization", invoice, price);
  invoice(false);
  invoice(false);
  order(compile, invoice);
  invoice(false);
  invoice(true);
}

function deoptimised_maglev() {
  deoptimised("OptimizeMaglevOnNextCall");
}

// The links are so small that each is inlined. It needs --allow-natives-syntax.
function chained() {
  const links = Array.from({ length: 119 }, (_, index) => `function link_${index + 1}() { link_${index}(); }`);
  const source = `let isLast = false; function last() { if (isLast) work(); } function link_0() { last(); }
    ${links.join("\n")}
    const all = [${links.map((_, index) => `link_${index}`)}, link_119];
    %NeverOptimizeFunction(last);
    for (const link of all) %PrepareFunctionForOptimization(link);
    link_119();
    link_119();
    %OptimizeFunctionOnNextCall(link_119);
    link_119();
    isLast = true;
    link_119();`;
  vm.compileFunction(source, ["work"], { filename: "chain.js" })(split);
}

// The script has two megabytes before its function, and is in no file.
function bundled() {
  const source = `${"// \u5408\u8a08\n".repeat(200000)}return [() => spin(2000)][0];`;
  repeat(vm.compileFunction(source, ["spin"], { filename: "/srv/dist/bundle.js" })(spin));
}

// Each thread has its own heap, in which the same numbers mean other scripts.
function working() {
  repeat(vm.compileFunction(`return function in_${scene}() { mark(); }`, ["mark"])(scenes[scene]));
}

function workers() {
  const start = (mark) => new Worker(__filename, { workerData: [mark, seconds, library] });
  return Promise.all(["mark_0", "mark_1"].map((mark) => new Promise((ended) => start(mark).on("exit", ended))));
}

function forked() {
  const child = require("node:child_process").fork(__filename, ["split", seconds, library], { stdio: "ignore" });
  return new Promise((ended) => child.on("exit", ended));
}

function gate(line) {
  fs.writeSync(1, `${line}\n`);
  fs.readSync(0, Buffer.alloc(1));
}

const scenes = {
  ...{ split, callback, churn, deep, unicode, block, corrupt, anonymous, matching, brief, deoptimised, bundled },
  ...{ deoptimised_maglev, chained, workers, forked, mark_0, mark_1 },
};

async function main() {
  // The other threads keep the name that they began with.
  process.title = "node scenes";
  process.dlopen(addon, library);
  gate("ready");
  await scenes[scene]();
  gate("");
}

(isMainThread ? main : working)();
