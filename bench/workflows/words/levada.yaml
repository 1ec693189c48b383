# Word count, one call at a time, so that a run's time less its functions' is the time between them.
name: words
durability: none
functions:
  load: {handler: words.load}
  count: {handler: words.count}
  merge: {handler: words.merge}
steps:
  - id: counts
    foreach: [0, 1, 2, 3, 4, 5, 6, 7]
    as: number
    concurrency: 1
    steps:
      - call: load
        with:
          number: ${ number }
          words: ${ input.words }
          hollow: ${ input.hollow }
      - call: count
        with: ${ load }
  - call: merge
    with:
      counts: ${ counts }
