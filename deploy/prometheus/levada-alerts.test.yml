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
