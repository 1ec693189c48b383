// The fields of the API's answers that the page reads.

type Child = import("./vendor/preact.js").Child;

/** JSON as it was written. A scalar is its text. */
type Exact = Map<string, Exact> | Exact[] | string;

/** `name` is that of one workflow or run, or empty. */
type View = (props: { name: string; query: URLSearchParams }) => Child;

/** What was last loaded and when, and the error of the latest try if that failed. */
interface Live<T> {
  data: T | null;
  at: number;
  error: unknown;
}

interface Token {
  role: string;
}

interface Waiting {
  step: string;
  items: number[];
  signal: string;
  until: string | null;
}

interface RunSummary {
  id: string;
  workflow: string;
  version: string;
  key: string | null;
  parent: string | null;
  status: string;
  created_at: string;
  ended_at: string | null;
  redrives: number;
  duration_seconds: number | null;
  waiting_for?: Waiting[];
}

interface RunPage {
  runs: RunSummary[];
  next: string | null;
  missing_nodes: string[];
}

interface RedrivePreview {
  version: string;
  kept: Record<string, number>;
  dropped: Record<string, number>;
}

interface StepError {
  kind: string;
  type: string | null;
  message: string;
  trace?: string | null;
}

interface Run extends RunSummary {
  error: (StepError & { step: string | null; items: number[] }) | null;
}

interface Attempt {
  step: string;
  items: number[];
  turns: number[];
  attempt: number;
  redrive: number;
  node: string;
}

interface Step extends Attempt {
  kind: string;
  target: string | null;
  status: string;
  queued_at: string;
  start_seconds: number;
  queue_seconds: number;
  cold_start_seconds: number;
  run_seconds: number;
  peak_bytes: number | null;
  input_bytes: number;
  output_bytes: number;
  critical: boolean;
  error: StepError | null;
}

interface Dropped {
  message: string;
}

interface Steps {
  steps: Step[];
  omitted: number;
  dropped: Dropped[];
  missing_nodes: string[];
}

interface LogLine extends Attempt {
  at: string;
  text: string;
}

interface Logs {
  lines: LogLine[];
  omitted: number;
  next: string;
  more: boolean;
  ended: boolean;
  dropped: Dropped[];
  missing_nodes: string[];
}

interface GraphStep {
  step: string;
  kind: string;
  target: string | null;
  nodes: string[];
}

interface GraphEdge {
  from: number;
  to: number;
  bytes: number | null;
  only_reads: boolean;
}

interface WorkflowGraph {
  version: string;
  steps: GraphStep[];
  edges: GraphEdge[];
  input_schema: Schema | null;
  missing_nodes: string[];
}

/** A JSON Schema. */
interface Schema {
  $ref?: string;
  type?: string | string[];
  title?: string;
  description?: string;
  format?: string;
  enum?: unknown[];
  default?: unknown;
  properties?: Record<string, Schema>;
  required?: string[];
  items?: Schema;
}

interface Deployed {
  name: string;
  version: string;
  deployed_at: string;
}

interface Version {
  version: string;
  active: boolean;
  deployed_at: string;
  token_id: string | null;
  token_name: string | null;
  images: { image: string; digest: string }[];
}

interface Schedule {
  workflow: string;
  id: string;
  cron: string;
  timezone: string;
  paused: boolean;
  next_at: string | null;
  last: { run: string; scheduled_at: string; status: string | null } | null;
  skipped: number | null;
  skipped_by_reason: Record<string, number> | null;
  backfilling: number | null;
}

interface BackfillPlan {
  firings: { scheduled_at: string; run: string | null }[];
  queued: number;
  warnings: string[];
}

interface Outage {
  node: string | null;
  began_at: string;
  ended_at: string | null;
}

interface Usage {
  nodes: NodeUsage[];
  missing_nodes: string[];
  has_controller: boolean;
  outages: Outage[];
}

interface NodeUsage {
  name: string;
  version: string;
  instances: number;
  calls: number;
  asked_bytes: number;
  used_bytes: number;
  reclaimed_bytes: number;
  gained_bytes: number;
  store_bytes: number;
  store_quota_bytes: number;
  unreachable: string[];
  started_at: string | null;
  database_problem: string | null;
}

interface Member {
  name: string;
  status: string;
  url: string;
  cores: number;
  slots: number;
  memory_bytes: number;
}
