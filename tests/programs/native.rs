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
            Some("mixed") => mixed(arguments["n"].as_u64().unwrap_or_default()),
            Some("ring") => {
                // The ring is the only shared memory of an instance that has had no buffer.
                Ok(std::fs::read_to_string("/proc/self/maps")?.contains("memfd:").into())
            }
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

/// Most calls are quick and quiet. Some print, fail, return a long text or crash.
fn mixed(n: u64) -> Result<Value, Error> {
    if n.is_multiple_of(97) {
        println!("{n}");
    }
    match (n % 700, n % 89, n % 83) {
        (699, ..) => std::process::exit(3),
        (_, 0, _) => Err(Error::new("Unlucky", n)),
        (.., 0) => Ok(n.to_string().repeat(3000).into()),
        _ => Ok(n.into()),
    }
}
