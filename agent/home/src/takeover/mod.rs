//! Moves runs between homes through the database: `terms` keeps this home's lease, `claims` takes
//! runs over and hands them on, and `move_in` brings the journal's runs there.

mod claims;
mod move_in;
mod terms;
