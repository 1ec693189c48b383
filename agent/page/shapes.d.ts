// The fields of the API's answers that the page reads.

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
}

interface StepError {
  kind: string;
  type: string | null;
  message: string;
}

interface Run extends RunSummary {
  output: unknown;
  blobs: string[];
  error:
    | (StepError & { step: string | null; items: number[]; trace: string | null; data: unknown })
    | null;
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

interface Logs {
  lines: (Attempt & { at: string; text: string })[];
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
}

interface WorkflowGraph {
  version: string;
  steps: GraphStep[];
  edges: GraphEdge[];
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
}

interface Member {
  name: string;
  status: string;
  url: string;
  cores: number;
  slots: number;
  memory_bytes: number;
}

/** Fills `main`, and keeps it fresh until `signal` says that the user has left. */
type View = (main: HTMLElement, signal: AbortSignal, name: string, query: URLSearchParams) => void;
