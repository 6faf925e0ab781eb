// The page's data, as data.rs writes it, and the state that its parts share.

interface Page {
  title: string;
  start_ms: number;
  samples: string;
  shares: string[];
  notes: string[];
  why_empty: string | null;
  columns: Column[];
  column: number;
  ratios: Ratio[];
  cgroups: Group[];
  processes: { name: string; cgroup: number }[];
  functions: string[];
  /** A letter for each function. colours.js has their meanings. */
  origins: string;
  rows: { paths: number[]; process: number[]; page: number[]; values: number[][] };
  lines: { names: [number, string][]; paths: number[]; rows: number[] };
}

interface Column {
  key: string;
  unit: string;
  status: string;
  /** Why it is an estimate, if it is one. */
  estimate: string | null;
  scaled: boolean;
  /** Lighter samples have no stack. */
  min_weight: number;
}

interface Ratio {
  name: string;
  numerator: number;
  denominator: number;
  percent: boolean;
}

interface Group {
  name: string;
  path: string;
  values: number[];
  histograms: Distribution[];
}

interface Distribution {
  source: string;
  meaning: string;
  unit: string;
  count: number;
  sum: number;
  quantiles: number[];
  buckets: [number, number][];
  levels: Distribution[];
  waited_behind: [string, number][];
  throttled_ns: number;
}

/** What the reader chose. Each number is an index, and -1 stands for no choice. */
interface Choice {
  column: number;
  ratio: number;
  cgroup: number;
  process: number;
  /** The lowest histogram page whose stacks are shown. */
  tail: number;
  /** The function whose callers and callees are shown. */
  detail: number;
  /** The node that fills the graph's width. The root is 0. */
  zoom: number;
  search: string;
}

/** Changes part of the choice, and shows the result. */
type Choose = (change: Partial<Choice>) => void;

interface TableColumn<Row> {
  title: string;
  /** What the column sorts by. Numbers start with the largest. */
  value: (row: Row) => number | string;
  cell: (row: Row) => Node | string;
}
