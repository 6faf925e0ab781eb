// All stacks as one call tree. It is stored in typed arrays indexed by node, with no object for each node, so that a
// million nodes take little memory and can be summed in a few passes.
//
// Nodes are numbered in preorder: node 0 is the root, and a node's descendants are those from it up to its `end`.

export class Tree {
  /** @param {Page} page */
  constructor(page) {
    const { paths, process } = page.rows;
    let size = 1;
    for (let at = 0; at < paths.length; at += 2 + paths[at + 1]) size += paths[at + 1];
    this.page = page;
    this.size = size;
    /** Each node's function. The root has none. */
    this.function = new Int32Array(size).fill(-1, 0, 1);
    this.parent = new Int32Array(size);
    this.end = new Int32Array(size);
    /** The node that each row ends in. */
    this.leaf = new Int32Array(process.length);

    const path = [0];
    for (let row = 0, at = 0, node = 1; row < process.length; row++) {
      let depth = paths[at++];
      for (let fresh = paths[at++]; fresh > 0; fresh--) {
        this.function[node] = paths[at++];
        this.parent[node] = path[depth++];
        path[depth] = node++;
      }
      this.leaf[row] = path[depth];
    }
    for (let node = size - 1; node >= 0; node--) {
      this.end[node] ||= node + 1;
      this.end[this.parent[node]] ||= this.end[node];
    }

    /** The rows that pass the filters. @type {number[]} */
    this.rows = [];
    this.filters = "";
    /** @type {Map<string, Float64Array>} */
    this.cache = new Map();
  }

  /** @param {Choice} choice */
  filter({ cgroup, process, tail }) {
    const filters = [cgroup, process, tail].join();
    if (filters === this.filters) return;
    const { rows, processes } = this.page;
    this.filters = filters;
    this.cache.clear();
    this.rows = [];
    rows.process.forEach((own, row) => {
      const chosen = (process < 0 || own === process) && (cgroup < 0 || processes[own].cgroup === cgroup);
      if (chosen && rows.page[row] >= tail) this.rows.push(row);
    });
  }

  /** What `compute` gives, kept until the filters change. @param {string} key @param {() => Float64Array} compute */
  cached(key, compute) {
    const sums = this.cache.get(key) ?? compute();
    this.cache.set(key, sums);
    return sums;
  }

  /** Each row's value. The columns of a base come after the page's own. @param {number} column */
  values(column) {
    const { rows, base } = this.page;
    return rows.values[column] ?? base?.values[column - rows.values.length];
  }

  /** Each node's value with that of its descendants. @param {number} column */
  totals(column) {
    return this.cached(`totals ${column}`, () => {
      const { leaf, parent } = this;
      const totals = new Float64Array(this.size);
      const values = this.values(column);
      for (const row of this.rows) totals[leaf[row]] += values[row];
      for (let node = totals.length - 1; node > 0; node--) totals[parent[node]] += totals[node];
      return totals;
    });
  }

  /** Each function's value in the stacks that end in it. @param {number} column */
  own(column) {
    return this.cached(`own ${column}`, () => {
      const own = new Float64Array(this.page.functions.length);
      const values = this.values(column);
      for (const row of this.rows) {
        if (this.leaf[row] > 0) own[this.function[this.leaf[row]]] += values[row];
      }
      return own;
    });
  }

  /** Each function's value in the stacks that it is in. @param {number} column */
  inclusive(column) {
    return this.cached(`inclusive ${column}`, () => this.gather(column, this.function.keys(), (node) => node));
  }

  /**
   * The callers and callees of the function `chosen`: for each function, the value of the stacks in which it calls
   * `chosen`, and of those in which `chosen` calls it.
   * @param {number} column @param {number} chosen
   */
  neighbours(column, chosen) {
    const own = [];
    for (let node = this.function.indexOf(chosen); node > 0; node = this.function.indexOf(chosen, node + 1))
      own.push(node);
    const below = [];
    for (const node of own) {
      for (let child = node + 1; child < this.end[node]; child = this.end[child]) below.push(child);
    }
    below.sort((a, b) => a - b);
    return {
      callers: this.gather(column, own, (node) => this.parent[node]),
      callees: this.gather(column, below, (node) => node),
    };
  }

  /**
   * The source lines of the function `chosen`: for each, the value of the stacks that pass it.
   * @param {number} column @param {number} chosen
   */
  lines(column, chosen) {
    const { names, paths, rows } = this.page.lines;
    const values = new Float64Array(this.leaf.length);
    for (const row of this.rows) values[row] = this.page.rows.values[column][row];
    const sums = new Float64Array(names.length);
    /** The function's lines on the present path. With recursion, only the first of each. @type {{line: number, depth: number}[]} */
    let passed = [];
    let at = 0;
    for (const row of rows) {
      const shared = paths[at++];
      if (passed.length > 0) passed = passed.filter(({ depth }) => depth < shared);
      for (let depth = shared, end = shared + paths[at++]; depth < end; depth++) {
        const line = paths[at++];
        if (names[line][0] === chosen && passed.every((it) => it.line !== line)) passed.push({ line, depth });
      }
      for (const { line } of passed) sums[line] += values[row];
    }
    return sums;
  }

  /**
   * Adds up `nodes`, which are in order, each under the function of the node that `owner` gives. A node below one that
   * already counted for the same function does not count again, so recursion adds nothing twice.
   * @param {number} column @param {Iterable<number>} nodes @param {(node: number) => number} owner
   */
  gather(column, nodes, owner) {
    const totals = this.totals(column);
    const sums = new Float64Array(this.page.functions.length);
    const countedUpTo = new Int32Array(sums.length);
    for (const node of nodes) {
      const index = this.function[owner(node)];
      if (index >= 0 && node >= countedUpTo[index]) {
        sums[index] += totals[node];
        countedUpTo[index] = this.end[node];
      }
    }
    return sums;
  }
}
