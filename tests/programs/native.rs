//! A function on the Rust SDK that does as its argument `how` says. Started with an argument of
//! its own, it answers three calls at once.

use levada_sdk::{Bytes, Error};
use serde_json::{Value, json};

fn main() {
    if std::env::args().nth(1).is_some() {
        let three = std::sync::Barrier::new(3);
        levada_sdk::serve_shared(|n: Value, call| -> Result<Value, Error> {
            three.wait();
            call.log(format_args!("call {}", n["n"]));
            Ok(json!([n["n"]]))
        })
    }
    let mut kept: Vec<Bytes> = Vec::new();
    levada_sdk::serve(move |arguments: Value, call| -> Result<Value, Error> {
        let data = || serde_json::from_value::<Bytes>(arguments["data"].clone());
        match arguments["how"].as_str() {
            Some("fail") => Ok("x".parse::<u8>()?.into()),
            Some("panic") => panic!("no luck"),
            Some("context") => {
                Ok(json!([call.context().step, call.context().node, std::process::id()]))
            }
            Some("keep") => {
                let (data, mut reversed) = (data()?, call.buffer(data()?.len())?);
                reversed.copy_from_slice(&data);
                reversed.reverse();
                kept.extend([data, reversed.into()]);
                Ok(json!([kept, kept[1]]))
            }
            _ => Ok(arguments),
        }
    })
}
