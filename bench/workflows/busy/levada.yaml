name: busy
description: One step that computes for a few milliseconds.
functions:
  # With many more, they would starve the client that shares their cores.
  work: {handler: work.increment, max_instances: 4}
steps:
  - {call: work, with: {x: "${ input.x }"}}
