# promtool test rules levada-alerts.test.yml
rule_files: [levada-alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'levada_measurements_up', values: 1 1 stale}
    alert_rule_test:
      - {alertname: LevadaControllerDown, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaControllerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No controller leads, or it cannot be scraped. Runs go on, but nothing can be deployed or planned."
  - interval: 1m
    input_series:
      - {series: 'levada_nodes{status="down"}', values: 0 0 2+0x30}
      - {series: 'levada_nodes{status="up"}', values: 3 3 1+0x30}
    alert_rule_test:
      - {alertname: LevadaNodeDown, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaNodeDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, status: down}
            exp_annotations:
              summary: "2 node(s) are down. Without a database, their runs wait for them. See `levada nodes`."
  - interval: 1m
    input_series:
      - {series: 'up{job="levada", levada_node="a"}', values: 1 1 0+0x30}
      - {series: 'up{job="levada", levada_node="b"}', values: 1 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaAgentNotScraped, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaAgentNotScraped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: levada, levada_node: a}
            exp_annotations:
              summary: "Prometheus cannot scrape node a."
  - interval: 1m
    input_series:
      - {series: 'levada_peers_unreachable{levada_node="a"}', values: 0 0 1+0x30}
      - {series: 'levada_peers_unreachable{levada_node="b"}', values: 0 1 0+0x30}
    alert_rule_test:
      - {alertname: LevadaPeersUnreachable, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaPeersUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, levada_node: a}
            exp_annotations:
              summary: "Node a cannot reach some of its peers over UDP. See `levada doctor`."
  - interval: 1m
    input_series:
      - {series: 'levada_journal_full{levada_node="a"}', values: 0 0 1+0x30}
      - {series: 'levada_journal_full{levada_node="b"}', values: 0 1 0+0x30}
    alert_rule_test:
      - {alertname: LevadaJournalFull, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaJournalFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, levada_node: a}
            exp_annotations:
              summary: "Node a refuses new runs, as its disk is full or failing. Its log says why."
  - interval: 1m
    input_series:
      - {series: 'levada_runs_total{workflow="w", status="failed"}', values: 0+10x30}
      - {series: 'levada_runs_total{workflow="w", status="succeeded"}', values: 0+90x30}
      - {series: 'levada_runs_total{workflow="fine", status="failed"}', values: 0+1x30}
      - {series: 'levada_runs_total{workflow="fine", status="succeeded"}', values: 0+99x30}
    alert_rule_test:
      - {alertname: LevadaRunsFailing, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaRunsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, workflow: w}
            exp_annotations:
              summary: "Over 5% of the runs of w fail. See `levada runs --status failed`."
  - interval: 1m
    input_series:
      - {series: 'levada_recoveries_total{workflow="w"}', values: 0+1x30}
      - {series: 'levada_recoveries_total{workflow="once"}', values: 0 50+0x30}
    alert_rule_test:
      - {alertname: LevadaRunsStartingOver, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaRunsStartingOver
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, workflow: w}
            exp_annotations:
              summary: "Runs of w keep starting over, as a node or a link comes and goes."
  - interval: 1m
    input_series:
      - {series: 'levada_step_queue_seconds_bucket{workflow="w", le="5"}', values: 0+5x30}
      - {series: 'levada_step_queue_seconds_bucket{workflow="w", le="15"}', values: 0+10x30}
      - {series: 'levada_step_queue_seconds_bucket{workflow="w", le="+Inf"}', values: 0+10x30}
      - {series: 'levada_step_queue_seconds_bucket{workflow="fine", le="5"}', values: 0+10x30}
      - {series: 'levada_step_queue_seconds_bucket{workflow="fine", le="15"}', values: 0+10x30}
      - {series: 'levada_step_queue_seconds_bucket{workflow="fine", le="+Inf"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: LevadaCallsQueueing, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaCallsQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, workflow: w}
            exp_annotations:
              summary: "Calls of w wait over 5 s for an instance. Add nodes, or raise `max_instances`."
  - interval: 1m
    input_series:
      - {series: 'levada_store_bytes{levada_node="a", tier="disk"}', values: 1000+0x30}
      - {series: 'levada_store_bytes{levada_node="b", tier="memory"}', values: 1000+0x30}
    alert_rule_test:
      - {alertname: LevadaStoreSpilling, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaStoreSpilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, levada_node: a}
            exp_annotations:
              summary: "Values on node a do not fit in memory, which slows runs. Raise its `store_floor`."
  - interval: 1m
    input_series:
      - {series: 'levada_measurements_up', values: 1 1 0+0x30}
    alert_rule_test:
      - {alertname: LevadaPlansUnmeasured, eval_time: 3m, exp_alerts: []}
      - alertname: LevadaPlansUnmeasured
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The controller cannot read the agents' metrics, so plans do not improve. `levada nodes` says why."
  - interval: 1m
    input_series:
      - {series: 'levada_controllers{status="down"}', values: 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaStandbyControllerDown, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaStandbyControllerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, status: down}
            exp_annotations:
              summary: "A controller is down. See `levada nodes`."
  - interval: 1m
    input_series:
      - {series: 'levada_database_away{levada_node="a"}', values: 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaDatabaseAway, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaDatabaseAway
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, levada_node: a}
            exp_annotations:
              summary: "Node a cannot write to the database, so its durable runs wait. Its log says why."
  - interval: 1m
    input_series:
      - {series: 'levada_database_risks', values: 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaDatabaseAtRisk, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaDatabaseAtRisk
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The database could lose or expose acknowledged runs. See `levada doctor`."
  - interval: 1m
    input_series:
      - {series: 'levada_database_rewound', values: 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaDatabaseRewound, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaDatabaseRewound
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The database has gone back in time, so runs may be lost or repeated. See `levada nodes`."
  - interval: 1m
    input_series:
      - {series: 'levada_home_replaced_total{levada_node="a"}', values: 0 0 1+0x30}
    alert_rule_test:
      - {alertname: LevadaHomeReplaced, eval_time: 2m, exp_alerts: []}
      - alertname: LevadaHomeReplaced
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, levada_node: a}
            exp_annotations:
              summary: "Node a was frozen or cut off, and others took over its runs."
  # In these tests the clock starts at 0, so the failures come after 2 hours.
  - interval: 10m
    input_series:
      - {series: 'levada_schedule_failure_timestamp_seconds{workflow="fine"}', values: 0x24}
      - {series: 'levada_schedule_failure_timestamp_seconds{workflow="once"}', values: 0x12 7500x12}
      - {series: 'levada_schedule_failure_timestamp_seconds{workflow="never-at-zero"}', values: _x13 7500x12}
      - {series: 'levada_schedule_failure_timestamp_seconds{workflow="restarted"}', values: 0x12 7500 0x12}
    alert_rule_test:
      - {alertname: LevadaScheduledRunFailed, eval_time: 120m, exp_alerts: []}
      - alertname: LevadaScheduledRunFailed
        eval_time: 150m
        exp_alerts:
          - exp_labels: {severity: warning, workflow: once}
            exp_annotations:
              summary: "A scheduled run of once has failed. See `levada runs --status failed --workflow once`."
          - exp_labels: {severity: warning, workflow: never-at-zero}
            exp_annotations:
              summary: "A scheduled run of never-at-zero has failed. See `levada runs --status failed --workflow never-at-zero`."
          - exp_labels: {severity: warning, workflow: restarted}
            exp_annotations:
              summary: "A scheduled run of restarted has failed. See `levada runs --status failed --workflow restarted`."
      - {alertname: LevadaScheduledRunFailed, eval_time: 190m, exp_alerts: []}
  # Each workflow has a firing at 10 minutes. The series without a node are the controller's.
  - interval: 1m
    input_series:
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="fine", levada_node="a"}', values: 600x9 4200x30}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="stuck", levada_node="a"}', values: 600x29 4200x10}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="paused", levada_node="a"}', values: 600x8 stale}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="down", levada_node="b"}', values: 600x2 stale _x26 4200x10}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="down"}', values: _x3 600x26 stale}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="weekly", levada_node="b"}', values: 604800x2 stale}
      - {series: 'levada_schedule_due_timestamp_seconds{workflow="weekly"}', values: _x3 604800x37}
    alert_rule_test:
      - {alertname: LevadaScheduledRunLate, eval_time: 14m, exp_alerts: []}
      - alertname: LevadaScheduledRunLate
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, workflow: stuck}
            exp_annotations:
              summary: "A scheduled run of stuck is over 5 minutes late. See `levada schedules`."
          - exp_labels: {severity: critical, workflow: down}
            exp_annotations:
              summary: "A scheduled run of down is over 5 minutes late. See `levada schedules`."
      - {alertname: LevadaScheduledRunLate, eval_time: 31m, exp_alerts: []}
  - interval: 1m
    input_series:
      - {series: 'levada_skipped_firings_total{workflow="fine", reason="missed"}', values: 0x60}
      - {series: 'levada_skipped_firings_total{workflow="fine", reason="paused"}', values: 0+1x60}
      - {series: 'levada_skipped_firings_total{workflow="slow", reason="overlap"}', values: 0x20 1x40}
      - {series: 'levada_skipped_firings_total{workflow="never-at-zero", reason="missed"}', values: _x21 3x40}
    alert_rule_test:
      - {alertname: LevadaScheduledRunSkipped, eval_time: 20m, exp_alerts: []}
      - alertname: LevadaScheduledRunSkipped
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, workflow: slow, reason: overlap}
            exp_annotations:
              summary: "A firing of slow started no run (overlap). `levada schedules backfill` can make up for it."
          - exp_labels: {severity: warning, workflow: never-at-zero, reason: missed}
            exp_annotations:
              summary: "A firing of never-at-zero started no run (missed). `levada schedules backfill` can make up for it."
      - {alertname: LevadaScheduledRunSkipped, eval_time: 40m, exp_alerts: []}
  - interval: 1m
    input_series:
      - {series: 'levada_refused_runs_total{levada_node="a", status="429"}', values: 0x4 1x30}
      - {series: 'levada_refused_runs_total{levada_node="a", status="503"}', values: 0x4 1x30}
      - {series: 'levada_refused_runs_total{levada_node="a", status="507"}', values: 0x4 1x30}
      - {series: 'levada_refused_runs_total{levada_node="b", status="429"}', values: 7x4 0x30}
    alert_rule_test:
      - {alertname: LevadaRunsRefused, eval_time: 4m, exp_alerts: []}
      - alertname: LevadaRunsRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, levada_node: a, status: '429'}
            exp_annotations:
              summary: "Node a has answered requests for new runs with 429."
          - exp_labels: {severity: warning, levada_node: a, status: '503'}
            exp_annotations:
              summary: "Node a has answered requests for new runs with 503."
          - exp_labels: {severity: warning, levada_node: a, status: '507'}
            exp_annotations:
              summary: "Node a has answered requests for new runs with 507."
      - {alertname: LevadaRunsRefused, eval_time: 20m, exp_alerts: []}
