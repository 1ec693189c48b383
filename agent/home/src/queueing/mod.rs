//! The queues of workflows that have `concurrency`.
//!
//! Each unfinished run has an **entry** in its queue, and starts once fewer than `limit` entries are
//! ahead of that. Entries join only at the back, so a run that may start stays so, and no grant has
//! to be recorded or taken back.
//!
//! With a database, an entry is part of its run's row. Without one, the workflow's coordinator
//! keeps the entries (`coordinator`). Either way, each home watches the queues that its
//! runs are in (`watching`).

mod coordinator;
mod watching;
