name: waits
description: Many calls that each wait a quarter of a second, as for a slow API.
functions:
  wait: {handler: slow.wait, calls_per_instance: 1000}
steps:
  - id: all
    foreach: ${ lists.range(input) }
    as: n
    steps:
      - call: wait
        with:
          n: ${ n }
output: ${ size(lists.range(input).filter(n, all[n] == n)) }
