//! Classes, arrays and tables.

use serde_json::json;

use super::{has_libraries, one_call};
use crate::harness::{Finish, User, assert_says, eventually};

#[test]
fn classes_arrays_and_tables_come_back_equal_on_one_node_and_across_two() {
    const YAML: &str = "durability: step
defaults: {memory: 1Gi, max_instances: 1}
functions:
  make: {handler: main.make}
  check: {handler: main.check, avoid: []}
steps:
  - foreach: ${ lists.range(input) }
    as: seed
    steps:
      - {call: make, with: {seed: '${ seed }'}}
      - call: check
        with:
          seed: ${ seed }
          typed: ${ make.typed }
          arrays: ${ [make.arrays[0], make.arrays.slice(1, 3) + [make.arrays[3]]].flatten() }
          table: ${ make.table }
          arrow: ${ make.arrow }
          polar: ${ make.polar }
          as_polars: ${ make.as_polars }";
    if !has_libraries() {
        return;
    }
    let user = User::new();
    for (nodes, avoided) in [(1, "[]"), (2, "[make]")] {
        user.workflow("all", &YAML.replace("[]", avoided), include_str!("samples.py"));
        let seeds = user.levada(&format!("run all --input 120 --nodes {nodes}")).json();
        assert_eq!(seeds, json!(Vec::from_iter(0..120)));
    }
}

#[test]
fn what_would_lose_its_meaning_is_refused_by_place() {
    let python = "
import dataclasses, datetime, numpy, pandas, pydantic, typing
class User(pydantic.BaseModel): age: int
@dataclasses.dataclass
class Team: since: datetime.date; users: list[User]
@dataclasses.dataclass
class Quote:
    text: str
    def __post_init__(self): self.text = '> ' + self.text
class Price(pydantic.BaseModel): cents: typing.Annotated[int, pydantic.AfterValidator(lambda n: n * 100)]
def f(code='1', team: Team = None): return {'at': [eval(code)]}";
    if !has_libraries() {
        return;
    }
    let user = User::new();
    user.workflow("app", &one_call("memory: 1Gi"), python);
    let (_dev, api) = user.dev("app");
    let refused = |input, pieces: &[&str]| {
        assert_says(api.error("app", &input)["message"].as_str().unwrap(), pieces)
    };
    for (code, cause) in [
        ("numpy.ma.array([1, 7], mask=[0, 1])", "MaskedArray"),
        ("numpy.array([{}])", "Python objects"),
        ("pandas.DataFrame({'a': [1, 'b']})", "column a"),
        ("pandas.Series([1])", "to_frame()"),
        ("pandas.NaT", "NaT"),
        ("Quote('a')", "changes `text` again"),
        ("Price(cents=2)", "changes `cents` again"),
    ] {
        refused(json!({"code": code}), &["result['at'][0]", cause]);
    }
    refused(json!({"team": {"since": "soon", "users": []}}), &["team['since']", "date"]);
    let team = json!({"since": "2020-01-01", "users": [{"age": 1}, {"age": "old"}]});
    refused(json!({"team": team}), &["team['users'][1]['age']", "User"]);
    assert_eq!(api.output("app", &json!({"code": "numpy.array(1.5)"})), json!({"at": [1.5]}));
}

#[test]
fn a_table_keeps_its_keys_and_integers_and_gains_no_column_from_one_library_to_another() {
    let yaml = "defaults: {memory: 1Gi}
functions: {f: {handler: main.f}, g: {handler: main.g}}
steps: [{call: f}, {call: g, with: '${ f }'}]";
    let python = "
import pandas as pd, polars as pl, typing
def f():
    keyed = pd.DataFrame({'n': [5, 6]}, pd.RangeIndex(1, 3, name='id'))
    large = pl.DataFrame({'n': [2**60 + 1, None], 'kind': pl.Series(['a', 'b'], dtype=pl.Categorical)})
    return dict(keyed=keyed, some=pd.DataFrame({'n': [1, 0, 2, 3]}).query('n > 0'), large=large, counts={7: 2})
def g(keyed: pl.DataFrame, some: pl.DataFrame, large: pd.DataFrame, counts: typing.Counter[int]):
    return [list(keyed['id']), some.columns, large.n[0], large.kind[1], counts.most_common()]";
    if !has_libraries() {
        return;
    }
    let user = User::new();
    user.workflow("app", yaml, python);
    assert_eq!(
        user.levada("run app").json(),
        json!([[1, 2], ["n"], (1u64 << 60) + 1, "b", [[7, 2]]])
    );
}

#[test]
fn a_union_gives_the_class_that_was_returned_or_says_that_it_cannot_tell() {
    let python = "
from __future__ import annotations
from dataclasses import dataclass
from typing import Literal, Union
@dataclass
class Collection: id: int
@dataclass
class Failed: id: int; why: str
@dataclass
class Cat: kind: Literal['cat']
@dataclass
class Dog: kind: Literal['dog']
@dataclass
class Twin: id: int
def f(all: list[Union[Collection, Failed, Cat, Dog]], twin: Collection | Twin | None = None):
    return [type(each).__name__ for each in all]";
    let user = User::new();
    user.workflow("app", &one_call(""), python);
    let (_dev, api) = user.dev("app");
    let all = json!([{"id": 1}, {"id": 1, "why": ""}, {"kind": "dog"}]);
    assert_eq!(api.output("app", &json!({"all": all})), json!(["Collection", "Failed", "Dog"]));
    let error = api.error("app", &json!({"all": [], "twin": {"id": 1}}));
    assert_says(error["message"].as_str().unwrap(), &["twin", "Literal"]);
}

#[test]
fn arrays_and_tables_outlive_a_restart_are_saved_as_files_and_reach_other_programs() {
    let yaml = "durability: step
defaults: {memory: 1Gi}
functions:
  f: {handler: main.f}
  total: {handler: main.total}
  size: {command: [sh, -c, 'python3 size.py']}
steps:
  - call: f
  - {wait: go}
  - {call: total, with: {grid: '${ f.grid }', rows: '${ f.rows }', raw: '${ f.grid }'}}
  - {call: size, with: {grid: '${ f.grid }'}}
output: {made: '${ f }', total: '${ total }', shape: '${ f.grid.shape }', size: '${ size }'}";
    let python = "
import numpy, pandas
def f(): return {'grid': numpy.ones((300, 200), 'f4'), 'rows': pandas.DataFrame({'n': [1, 2]})}
def total(grid, rows, raw: bytes): return [grid.sum(), rows.n.sum(), len(raw), grid.flags.writeable]";
    if !has_libraries() {
        return;
    }
    let user = User::new();
    user.workflow("app", yaml, python);
    let size = "import json, os, sys; print(os.path.getsize(json.load(sys.stdin)['grid']))";
    user.write("app/size.py", size);
    let (mut dev, api) = user.dev("app --data-dir data");
    let id = api.post("/v1/workflows/app/runs", &json!({})).json(202)["id"].take();
    let (id, path) = (id.as_str().unwrap(), format!("/v1/runs/{}", id.as_str().unwrap()));
    eventually("the first step", || {
        let steps = api.get(&format!("{path}/steps")).json(200).to_string();
        steps.contains("succeeded").then_some(())
    });
    dev.signal(rustix::process::Signal::TERM);
    dev.wait();

    let (_dev, _) = user.dev("--data-dir data");
    user.levada(&format!("signal {id} go")).ends_with(0);
    let run = user.levada(&format!("show {id} --wait --json --save out")).json();
    let output = &run["output"];
    assert_eq!(output["total"], json!([60_000.0, 3, 240_000, false]));
    assert_eq!([&output["shape"], &output["size"]], [&json!([300, 200]), &json!(240_000)]);
    let read = "import numpy, pandas
print(numpy.load('out/made/grid.npy').shape, *pandas.read_feather('out/made/rows.arrow').n)";
    assert_eq!(user.command("python3").args(["-c", read]).ends_with(0).0, "(300, 200) 1 2\n");
}
