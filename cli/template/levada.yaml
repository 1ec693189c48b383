name: NAME
functions:
  greet: {handler: main.greet}
  join: {handler: main.join}
steps:
  - id: greetings
    foreach: ${ input.?names.orValue(["world"]) }
    as: name
    steps:
      - call: greet
        with:
          name: ${ name }
  - call: join
    with:
      lines: ${ greetings }
