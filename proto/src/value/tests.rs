use super::*;

fn shown(value: &Value) -> String {
    match value.unpacked().unwrap() {
        Value::List(items) => format!("{:?}", items.iter().map(shown).collect::<Vec<_>>()),
        Value::Map(map) => {
            format!("{:?}", map.iter().map(|(k, v)| (k, shown(v))).collect::<Vec<_>>())
        }
        Value::Bytes(blob) => format!("bytes {:?}", &blob.contents().unwrap()[..]),
        scalar => format!("{scalar:?}"),
    }
}

fn sent(value: &Value) -> Value {
    Value::from_parts(value.to_parts()).unwrap()
}

fn bytes(contents: &[u8]) -> Value {
    Value::Bytes(contents.to_vec().into())
}

#[test]
fn json_arrives_as_it_was_written() {
    let text = r#"{"z":18446744073709551615,"a":[-9223372036854775808,1.0,0.1,""],"é😀":null}"#;
    let parts = Value::from_json(text.as_bytes()).unwrap().to_parts();
    assert_eq!(std::str::from_utf8(&parts[0].blob.contents().unwrap()), Ok(text));
}

#[test]
fn bytes_are_told_from_empty_strings_through_any_wrapping() {
    let inner = Value::list(vec!["".into(), bytes(b"one"), "".into(), bytes(b"")]);
    let wrap = |item| Value::map(Entries::from([("".into(), bytes(b"two")), ("k".into(), item)]));
    assert_eq!(shown(&sent(&wrap(sent(&inner)))), shown(&wrap(inner)));
}

#[test]
fn a_large_document_is_passed_on_without_a_copy() {
    let large = sent(&Value::list(vec!["x".repeat(100_000).as_str().into(), bytes(b"in")]));
    let wrapped = Value::list(vec![Value::Int(1), large.clone()]);
    let parts = wrapped.to_parts();
    assert_eq!(&*parts[0].blob.contents().unwrap(), br#"[1,""]"#);
    assert_eq!(parts[1].blob.identity(), large.to_parts()[0].blob.identity());
    assert_eq!(shown(&sent(&wrapped)), shown(&wrapped));
}

#[test]
fn an_integer_past_64_bits_is_refused_not_rounded() {
    for text in ["[18446744073709551616]", "-9223372036854775809"] {
        assert!(matches!(Value::from_json(text.as_bytes()), Err(ValueError::HugeInteger(_))));
    }
    assert!(Value::from_json(br#"[1e30, "18446744073709551616", 18446744073709551616.0]"#).is_ok());
}

#[test]
fn depth_has_one_limit() {
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    assert!(Value::from_json(nested(100).as_bytes()).is_ok());
    for depth in [101, 100_000] {
        assert_eq!(Value::from_json(nested(depth).as_bytes()).unwrap_err(), ValueError::TooDeep);
    }
}

#[test]
fn depth_hidden_in_layers_of_documents_is_refused() {
    let check = || {
        let padding = Value::from("x".repeat(limits::INLINE_BYTES).as_str());
        let mut value = Value::Null;
        for _ in 0..50 {
            let deep = (0..45).fold(value, |inner, _| Value::list(vec![inner]));
            value = sent(&Value::list(vec![padding.clone(), deep]));
            value.unpacked().unwrap();
        }
        assert_eq!(value.to_json().unwrap_err(), ValueError::TooDeep);
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn parts_that_do_not_fit_are_refused() {
    let good = Value::list(vec![bytes(b"a"), bytes(b"b")]).to_parts();
    let breaks: [fn(&mut Vec<Part>); 5] = [
        |parts| parts[1].offset = 0,
        |parts| parts[2].offset = parts[1].offset,
        |parts| parts[2].offset = u32::MAX,
        |parts| parts[0].kind = PartKind::Json { holes: u32::MAX },
        |parts| parts[0].kind = PartKind::Json { holes: 1 },
    ];
    for damage in breaks {
        let mut parts = good.clone();
        damage(&mut parts);
        assert_eq!(Value::from_parts(parts).unwrap_err(), ValueError::BadParts);
    }
}

#[test]
fn clients_can_tell_bytes_from_a_map_that_looks_like_them() {
    let lookalike = Value::from_json(br#"{"$blob":"0","size":1}"#).unwrap();
    let value =
        Value::map(Entries::from([("a/b".into(), Value::list(vec![lookalike, bytes(b"x")]))]));
    let json = sent(&value).to_json().unwrap();
    assert_eq!(json.text, r#"{"a/b":[{"$blob":"0","size":1},{"$blob":"0","size":1}]}"#);
    assert_eq!(json.blobs.iter().map(|blob| &*blob.0).collect::<Vec<_>>(), ["/a~1b/1"]);
}

#[test]
fn items_are_counted_outside_strings() {
    for (json, items) in
        [("1", 0), ("[ ]", 0), ("[1, [2, 3], {}]", 5), (r#"{"a,[": "\\", "b": ["\",{", null]}"#, 4)]
    {
        assert_eq!(parse::count_items(json.as_bytes()), items, "{json}");
    }
}
