name: foreach
durability: none
functions:
  increment: {handler: arithmetic.increment}
steps:
  - id: all
    foreach: ${ lists.range(input) }
    as: x
    steps:
      - try:
          - {call: increment, with: {x: "${ x }"}}
        catch: []
output: ${ all[size(all) - 1] }
