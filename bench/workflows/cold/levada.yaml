name: cold
description: One step, whose instance can be told to end.
durability: none
functions:
  increment: {handler: mortal.increment, retry: {attempts: 1}}
steps:
  - {call: increment, with: {x: "${ input.x }"}}
