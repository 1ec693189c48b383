//! Internal to Levada.
