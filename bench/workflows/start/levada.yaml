name: start
description: One step, so that a run is nearly all start-up and shutdown.
functions:
  increment: {handler: arithmetic.increment}
steps:
  - call: increment
    with:
      x: ${ input.x }
