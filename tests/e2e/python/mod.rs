//! Python as people write it.

mod calling;
mod cancels;
mod debugging;
mod items;
mod leftovers;
mod memory;
mod projects;
mod sharing;
mod values;

use crate::harness::has_modules;

/// Returns a workflow with one call of `main.f`, whose arguments are the input.
fn one_call(settings: &str) -> String {
    format!(
        "functions: {{f: {{handler: main.f, {settings}}}}}\nsteps: [{{call: f, with: '${{ input }}'}}]"
    )
}

fn has_libraries() -> bool {
    has_modules("httpx, joblib, numpy, pandas, polars, pyarrow, pydantic, pytest, sqlalchemy, tqdm")
}
