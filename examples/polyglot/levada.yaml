# cargo install --path examples/polyglot --root examples/polyglot
# levada run examples/polyglot --file addresses=FILE --save out
name: polyglot
description: Cleans a list of addresses in Python, drops repeats in Rust, and compresses it in a shell script.
functions:
  clean: {handler: addresses.clean}
  unique: {command: [./bin/polyglot], protocol: native}
  compress: {command: [./compress.sh]}
steps:
  - call: clean
    with:
      text: ${ input.addresses }
  - call: unique
    with:
      text: ${ clean }
  - call: compress
    with:
      text: ${ unique.text }
output:
  addresses.gz: ${ compress.archive }
  kept: ${ compress.lines }
  dropped: ${ unique.dropped }
