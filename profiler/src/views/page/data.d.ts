// The page's data, as data.rs writes it, and the state that its parts share.

interface Page {
  measured: string;
  duration_ns: number;
  covered: Span[];
  verdicts: string[];
  agent: { most_window_ms: number; has_files: boolean } | null;
  time: Time | null;
  base: Base | null;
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

/** A start and an end, in milliseconds since 1970. */
type Span = [number, number];

/** The figures to compare with. */
interface Base {
  covered: Span[];
  duration_ns: number;
  /** What its sums are multiplied by, to stand for as much time or work. */
  scale: number;
  values: number[][];
  cgroups: number[][];
}

interface Time {
  chart: Chart;
  /** For each row: the number of its cells, and then each one's slice, part and value. */
  cells: number[];
  flaws: string;
  seen: number[];
  dropped: number[];
}

interface Chart {
  slice_ms: number;
  slices: Slice[];
  covered: Span[];
  values: { key: string; unit: string; is_level: boolean }[];
  /** For each value: a slice, its figure there, the next slice, and so on. */
  tracks: { name: string; path: string; values: number[][] }[];
  notes: string[];
}

interface Slice {
  round_ms: number;
  start_ms: number;
  end_ms: number;
  recorded_ns: number;
}

/** The times that the reader chose. */
interface Times {
  window?: Span;
  base?: Span;
  /** What the chart shows: a span, or so many milliseconds up to now. */
  range?: Span | number;
}

/** Changes fields of the address, or removes those that are undefined, and shows the result. */
type Go = (fields: Record<string, string | undefined>) => void;

interface Column {
  key: string;
  unit: string;
  status: string;
  /** Why it is an estimate, if it is one. */
  estimate: string | null;
  scaled: boolean;
  /** Lighter samples have no stack. */
  min_weight: number;
  is_level: boolean;
  /** What one sample stands for on average. */
  grain: number;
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
  /** A holder, its total, and then a slice and its time there, and so on. */
  waited_behind: [string, number, number[]][];
  throttled_ns: number;
  cells: number[];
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
