name: buffer
description: One function fills shared memory in place; another reads a byte of each page.
durability: none
functions:
  fill: {handler: pages.fill}
  sample: {handler: pages.sample}
steps:
  - call: fill
    with:
      size: ${ input.size }
      byte: ${ input.byte }
  - call: sample
    with:
      data: ${ fill }
