name: records
description: Small records are made, filtered and counted, each by a function of its own.
functions:
  make: {handler: rows.make_records}
  keep: {handler: rows.keep_records}
  count: {handler: rows.count_records}
steps:
  - call: make
    with:
      count: ${ input.count }
      first: ${ input.first }
  - call: keep
    with:
      records: ${ make }
  - call: count
    with:
      records: ${ keep }
