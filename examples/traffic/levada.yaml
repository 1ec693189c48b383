# Reports on a web site's traffic from a folder of logs. From the repository's root:
#   levada run examples/traffic --file logs=examples/traffic/logs --input '{"chunk_rows": 20}'
name: traffic
description: Picks a parser for each log file, tallies its chunks side by side, and adds them up.
functions:
  split_log: {handler: access_log.split}
  tally_log: {handler: access_log.tally}
  split_csv: {handler: csv_export.split}
  tally_csv: {handler: csv_export.tally}
  report: {handler: summary.report}
steps:
  - id: chunk_rows
    value: ${ input.?chunk_rows.orValue(10000) }

  - id: files
    foreach: ${ input.logs }
    as: file
    steps:
      # Null for a file of any other kind.
      - id: tallies
        switch:
          - when: ${ file.name.matches('(?i)[.]log([.][0-9]+)?$') }
            steps:
              - call: split_log
                with:
                  data: ${ file.data }
                  rows: ${ chunk_rows }
              - foreach: ${ split_log }
                as: lines
                steps:
                  - call: tally_log
                    with:
                      chunk: ${ lines }
          - when: ${ file.name.lowerAscii().endsWith('.csv') }
            steps:
              - call: split_csv
                with:
                  data: ${ file.data }
                  rows: ${ chunk_rows }
              - foreach: ${ split_csv }
                as: records
                steps:
                  - call: tally_csv
                    with:
                      chunk: ${ records }
      - value:
          name: ${ file.name }
          tallies: ${ tallies }

  - call: report
    with:
      files: ${ files }
      top: ${ input.?top.orValue(5) }
