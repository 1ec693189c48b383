//! The names of slots as bytes, which sort as slots do. They are part of the stored format.

use levada_journal::Slot;

pub(crate) fn encode(slot: &Slot) -> Vec<u8> {
    match slot {
        Slot::Head => vec![0],
        Slot::End => vec![1],
        Slot::Input => vec![2],
        Slot::Step(key) => [&[3], key.as_bytes()].concat(),
        Slot::Signal(number) => [&[4][..], &number.to_be_bytes()].concat(),
        Slot::SignalPayload(number) => [&[5][..], &number.to_be_bytes()].concat(),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Option<Slot> {
    let number = |rest: &[u8]| rest.try_into().ok().map(u64::from_be_bytes);
    match bytes.split_first()? {
        (1, []) => Some(Slot::End),
        (2, []) => Some(Slot::Input),
        (3, key) => Some(Slot::Step(str::from_utf8(key).ok()?.into())),
        (4, rest) => number(rest).map(Slot::Signal),
        (5, rest) => number(rest).map(Slot::SignalPayload),
        _ => None,
    }
}
