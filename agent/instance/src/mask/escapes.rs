//! How a text looks once JSON, Python or a URL has escaped it.

/// Longer forms are left out, since a printed line is held back for the length of the longest.
const MAX_FORM_BYTES: usize = 64 << 10;

/// Returns the escaped forms of a text. Some may equal the text, or each other.
pub(super) fn forms_of(text: &str) -> Vec<String> {
    let quoted = json(text);
    let ascii = [false, true].map(|is_upper| ascii_json(&quoted, is_upper));
    let mut forms = Vec::from(python(text));
    // JSON is often quoted once more, in other JSON or in an exception's message.
    for form in ascii.into_iter().chain([quoted]) {
        forms.extend(python(&form));
        forms.extend([json(&form), form.replace('/', "\\/"), form]);
    }
    for kept in ["-._~", "-._~/"] {
        let is_kept = |byte: u8| byte.is_ascii_alphanumeric() || kept.as_bytes().contains(&byte);
        let url = by_byte(text, is_kept, |byte| format!("%{byte:02X}"));
        forms.extend([url.replace("%20", "+"), url]);
    }
    forms.retain(|form| form.len() <= MAX_FORM_BYTES);
    forms
}

/// Returns the text as it stands between the quotes of a JSON string.
fn json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// Returns the text as `repr` writes it in a string and in bytes, with either kind of quotes.
fn python(text: &str) -> [String; 4] {
    let double = text.replace('\\', "\\\\").replace('\t', "\\t");
    let single = double.replace('\'', "\\'");
    let bytes = |repr| by_byte(repr, |byte| byte.is_ascii(), |byte| format!("\\x{byte:02x}"));
    [bytes(&double), bytes(&single), double, single]
}

fn ascii_json(json: &str, is_upper: bool) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ if is_upper => format!("\\u{unit:04X}"),
        _ => format!("\\u{unit:04x}"),
    };
    if json.is_ascii() { json.to_owned() } else { json.encode_utf16().map(escape).collect() }
}

fn by_byte(text: &str, is_kept: impl Fn(u8) -> bool, escape: impl Fn(u8) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for byte in text.bytes() {
        match is_kept(byte) {
            true => escaped.push(byte.into()),
            false => escaped += &escape(byte),
        }
    }
    escaped
}
