//! Each kind of mistake, as its author is told of it. To accept new wording, run the tests with
//! `INSTA_UPDATE=always` and read the difference.

use crate::{cases, refusal};

pub const FILES: [(&str, &str); 5] = [
    ("yaml", include_str!("mistakes/yaml.txt")),
    ("keys", include_str!("mistakes/keys.txt")),
    ("settings", include_str!("mistakes/settings.txt")),
    ("names", include_str!("mistakes/names.txt")),
    ("expressions", include_str!("mistakes/expressions.txt")),
];

#[test]
fn each_mistake_is_placed_and_explained() {
    for (topic, file) in FILES {
        let told = |(title, source)| match crate::parse(source) {
            Ok(_) => panic!("accepted: {title}"),
            Err(invalid) => format!("=== {title}\n{invalid}\n"),
        };
        insta::assert_snapshot!(topic, cases(file).map(told).collect::<String>());
    }
}

#[test]
fn line_ends_and_a_byte_order_mark_change_no_message() {
    for (title, source) in FILES.iter().flat_map(|(_, file)| cases(file)) {
        let expected = refusal(source);
        for variant in
            [source.replace('\n', "\r\n"), source.replace('\n', "\r"), format!("\u{feff}{source}")]
        {
            assert_eq!(refusal(&variant), expected, "{title}: {variant:?}");
        }
    }
}
