//! A controller and agents as daemons.

mod access;
mod backup;
mod concurrency;
mod feedback;
mod folders;
mod images;
mod large;
mod load;
mod namespaces;
mod needs;
mod nodes;
mod removals;
mod restores;
mod teams;
mod versions;

/// Three functions. The input gives the sizes that `a` passes to `b`, and `b` to `c`.
const CHAIN: &str = "
functions:
  a: {handler: main.a}
  b: {handler: main.b}
  c: {handler: main.c}
steps:
  - {call: a, with: {sizes: '${ input }'}}
  - {call: b, with: {data: '${ a.data }', size: '${ a.next }'}}
  - {call: c, with: {data: '${ b }'}}
";

const CHAIN_PYTHON: &str = "
def a(sizes): return {'data': bytes(sizes[0]), 'next': sizes[1]}
def b(data: memoryview, size): return bytes(size)
def c(data: memoryview): return len(data)
";
