name: loop
durability: none
functions:
  increment: {handler: arithmetic.increment}
steps:
  - loop: 0
    as: x
    while: ${ x < input }
    steps:
      - {call: increment, with: {x: "${ x }"}}
