name: fan32
description: Thirty-two calls side by side over two functions, then their sum.
durability: none
functions:
  even: {handler: arithmetic.increment}
  odd: {handler: arithmetic.increment}
  total: {handler: arithmetic.total}
steps:
  - id: fan
    parallel:
      - {id: s0, call: even, with: {x: "${ input.x }"}}
      - {id: s1, call: odd, with: {x: "${ input.x }"}}
      - {id: s2, call: even, with: {x: "${ input.x }"}}
      - {id: s3, call: odd, with: {x: "${ input.x }"}}
      - {id: s4, call: even, with: {x: "${ input.x }"}}
      - {id: s5, call: odd, with: {x: "${ input.x }"}}
      - {id: s6, call: even, with: {x: "${ input.x }"}}
      - {id: s7, call: odd, with: {x: "${ input.x }"}}
      - {id: s8, call: even, with: {x: "${ input.x }"}}
      - {id: s9, call: odd, with: {x: "${ input.x }"}}
      - {id: s10, call: even, with: {x: "${ input.x }"}}
      - {id: s11, call: odd, with: {x: "${ input.x }"}}
      - {id: s12, call: even, with: {x: "${ input.x }"}}
      - {id: s13, call: odd, with: {x: "${ input.x }"}}
      - {id: s14, call: even, with: {x: "${ input.x }"}}
      - {id: s15, call: odd, with: {x: "${ input.x }"}}
      - {id: s16, call: even, with: {x: "${ input.x }"}}
      - {id: s17, call: odd, with: {x: "${ input.x }"}}
      - {id: s18, call: even, with: {x: "${ input.x }"}}
      - {id: s19, call: odd, with: {x: "${ input.x }"}}
      - {id: s20, call: even, with: {x: "${ input.x }"}}
      - {id: s21, call: odd, with: {x: "${ input.x }"}}
      - {id: s22, call: even, with: {x: "${ input.x }"}}
      - {id: s23, call: odd, with: {x: "${ input.x }"}}
      - {id: s24, call: even, with: {x: "${ input.x }"}}
      - {id: s25, call: odd, with: {x: "${ input.x }"}}
      - {id: s26, call: even, with: {x: "${ input.x }"}}
      - {id: s27, call: odd, with: {x: "${ input.x }"}}
      - {id: s28, call: even, with: {x: "${ input.x }"}}
      - {id: s29, call: odd, with: {x: "${ input.x }"}}
      - {id: s30, call: even, with: {x: "${ input.x }"}}
      - {id: s31, call: odd, with: {x: "${ input.x }"}}
  - call: total
    with:
      terms: ${ fan }
