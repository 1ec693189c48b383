name: counting
steps:
  - loop: ${ input.x }
    as: x
    while: ${ x < input.x + 1000 }
    steps:
      - value: ${ x + 1 }
