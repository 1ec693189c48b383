name: compute
description: Many calls that each compute for 10 ms.
functions:
  compute: {handler: work.compute}
steps:
  - id: all
    foreach: ${ lists.range(input) }
    as: n
    steps:
      - call: compute
        with:
          n: ${ n }
output: ${ size(lists.range(input).filter(n, all[n] == n)) }
