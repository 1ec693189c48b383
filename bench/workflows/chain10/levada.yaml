name: chain10
description: Ten steps in a row, each in another process than the one before.
durability: none
functions:
  even: {handler: arithmetic.increment}
  odd: {handler: arithmetic.increment}
steps:
  - {id: s0, call: even, with: {x: "${ input.x }"}}
  - {id: s1, call: odd, with: {x: "${ s0 }"}}
  - {id: s2, call: even, with: {x: "${ s1 }"}}
  - {id: s3, call: odd, with: {x: "${ s2 }"}}
  - {id: s4, call: even, with: {x: "${ s3 }"}}
  - {id: s5, call: odd, with: {x: "${ s4 }"}}
  - {id: s6, call: even, with: {x: "${ s5 }"}}
  - {id: s7, call: odd, with: {x: "${ s6 }"}}
  - {id: s8, call: even, with: {x: "${ s7 }"}}
  - {id: s9, call: odd, with: {x: "${ s8 }"}}
