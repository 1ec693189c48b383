name: table
description: One function makes a pandas table, and another sums a column.
defaults: {memory: 1Gi}
functions:
  make: {handler: tables.make}
  total: {handler: tables.total}
steps:
  - call: make
    with:
      rows: ${ input.rows }
      first: ${ input.first }
  - call: total
    with:
      table: ${ make }
