groups:
  - name: levada
    rules:
      - alert: LevadaControllerDown
        expr: absent(levada_measurements_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No controller leads, or it cannot be scraped. Runs go on, but nothing can be deployed or planned."
      - alert: LevadaNodeDown
        expr: levada_nodes{status="down"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} node(s) are down. Without a database, their runs wait for them. See `levada nodes`."
      - alert: LevadaAgentNotScraped
        expr: up{job="levada", levada_node!=""} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape node {{ $labels.levada_node }}."
      - alert: LevadaPeersUnreachable
        expr: levada_peers_unreachable > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.levada_node }} cannot reach some of its peers over UDP. See `levada doctor`."
      - alert: LevadaJournalFull
        expr: levada_journal_full > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.levada_node }} refuses new runs, as its disk is full or failing. Its log says why."
      - alert: LevadaStandbyControllerDown
        expr: levada_controllers{status="down"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A controller is down. See `levada nodes`."
      - alert: LevadaDatabaseAway
        expr: levada_database_away > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.levada_node }} cannot write to the database, so its durable runs wait. Its log says why."
      - alert: LevadaDatabaseAtRisk
        expr: levada_database_risks > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The database could lose or expose acknowledged runs. See `levada doctor`."
      - alert: LevadaDatabaseRewound
        expr: levada_database_rewound > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The database has gone back in time, so runs may be lost or repeated. See `levada nodes`."
      - alert: LevadaHomeReplaced
        expr: increase(levada_home_replaced_total[30m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.levada_node }} was frozen or cut off, and others took over its runs."
      - alert: LevadaRunsFailing
        expr: >-
          sum by (workflow) (rate(levada_runs_total{status="failed"}[10m]))
          / sum by (workflow) (rate(levada_runs_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the runs of {{ $labels.workflow }} fail. See `levada runs --status failed`."
      - alert: LevadaScheduledRunFailed
        # The metric is 0 again after a restart, so its last hour is looked through.
        expr: time() - max by (workflow) (max_over_time(levada_schedule_failure_timestamp_seconds[1h])) < 3600
        labels: {severity: warning}
        annotations:
          summary: "A scheduled run of {{ $labels.workflow }} has failed. See `levada runs --status failed --workflow {{ $labels.workflow }}`."
      - alert: LevadaScheduledRunLate
        # The controller reports this metric for a coordinator that is down. Nobody does during a pause.
        expr: time() - min by (workflow) (levada_schedule_due_timestamp_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "A scheduled run of {{ $labels.workflow }} is over 5 minutes late. See `levada schedules`."
      - alert: LevadaScheduledRunSkipped
        # An agent counts missed firings as it starts, so that series may never be seen at zero.
        expr: >-
          sum by (workflow, reason) (
            increase(levada_skipped_firings_total{reason!="paused"}[15m]) > 0
            or levada_skipped_firings_total{reason!="paused"} > 0 unless levada_skipped_firings_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "A firing of {{ $labels.workflow }} started no run ({{ $labels.reason }}). `levada schedules backfill` can make up for it."
      - alert: LevadaRunsRefused
        expr: sum by (levada_node, status) (increase(levada_refused_runs_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.levada_node }} has answered requests for new runs with {{ $labels.status }}."
      - alert: LevadaRunsStartingOver
        expr: sum by (workflow) (rate(levada_recoveries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.workflow }} keep starting over, as a node or a link comes and goes."
      - alert: LevadaCallsQueueing
        expr: histogram_quantile(0.9, sum by (workflow, le) (rate(levada_step_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls of {{ $labels.workflow }} wait over 5 s for an instance. Add nodes, or raise `max_instances`."
      - alert: LevadaStoreSpilling
        expr: sum by (levada_node) (levada_store_bytes{tier!="memory"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Values on node {{ $labels.levada_node }} do not fit in memory, which slows runs. Raise its `store_floor`."
      - alert: LevadaPlansUnmeasured
        expr: levada_measurements_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The controller cannot read the agents' metrics, so plans do not improve. `levada nodes` says why."
