name: modest
description: One step that waits, and uses 35 MiB of the 256 that it has by default.
functions:
  work: {handler: work.increment}
steps:
  - {call: work, with: {x: "${ input.x }"}}
