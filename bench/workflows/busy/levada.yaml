name: busy
description: One step that computes for a few milliseconds.
functions:
  work: {handler: work.increment}
steps:
  - {call: work, with: {x: "${ input.x }"}}
