//! FaaSFlow's folders and WfFormat traces.

mod faasflow;
mod traces;
