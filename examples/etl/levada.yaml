# levada run examples/etl --save out
name: etl
description: Each night, totals the shops' sales files by day. A bad file is named and left out.
schedules:
  - cron: 0 2 * * *
    timezone: Europe/Lisbon
defaults:
  memory: 1Gi
  env: {INBOX: inbox}               # `levada deploy --env INBOX=/srv/sales` sets your own
functions:
  find: {handler: sales.find}
  read: {handler: sales.read}
  total: {handler: sales.total}
  alert: {handler: sales.alert}
steps:
  - call: find
  - id: tables
    foreach: ${ find }
    as: name
    concurrency: 4
    tolerate: 40%
    steps:
      - call: read
        with:
          name: ${ name }
  - call: total
    with:
      tables: ${ tables.results }
output:
  days: ${ total.days }
  revenue: ${ total.revenue }
  skipped: "${ tables.failures.map(it, {'file': find[it.index], 'why': it.error.message}) }"
on_failure:
  - call: alert
    with:
      text: "Run ${ run.id } failed: ${ error.message }"
