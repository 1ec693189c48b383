//! A run's id, as text and as it is stored.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::NodeId;

/// In binary formats, this bit above the home's 16 says that a nonce follows the serial.
const HAS_NONCE: u32 = 1 << 16;

/// Names a run and its home, the agent that accepted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct RunId {
    pub home: NodeId,
    /// The home's boot number. It differs at each start, so that ids are never used again.
    pub boot: u64,
    pub serial: u64,
    /// Random bits, so that nobody can guess the id. Ids of format 1 have none, which is 0.
    #[serde(default)]
    pub nonce: u64,
}

impl RunId {
    /// Returns the id as bytes that sort as ids do.
    pub fn to_bytes(self) -> Vec<u8> {
        let numbers = [self.boot, self.serial, self.nonce].map(u64::to_be_bytes);
        [&self.home.0.to_be_bytes(), numbers.as_flattened()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (home, rest) = bytes.split_first_chunk()?;
        let (&[boot, serial, nonce], []) = rest.as_chunks() else { return None };
        let [boot, serial, nonce] = [boot, serial, nonce].map(u64::from_be_bytes);
        Some(Self { home: NodeId(u16::from_be_bytes(*home)), boot, serial, nonce })
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}-{:x}", self.home.0, self.boot, self.serial)?;
        if self.nonce == 0 { Ok(()) } else { write!(f, "-{:016x}", self.nonce) }
    }
}

impl FromStr for RunId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut numbers = text.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let mut next = || numbers.next().flatten().ok_or(());
        let home = NodeId(next()?.try_into().map_err(drop)?);
        let id = RunId { home, boot: next()?, serial: next()?, nonce: next().unwrap_or(0) };
        if id.to_string() == text { Ok(id) } else { Err(()) }
    }
}

impl Serialize for RunId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (home, Self { boot, serial, nonce, .. }) = (u32::from(self.home.0), *self);
        match nonce {
            _ if serializer.is_human_readable() => Self::serialize(self, serializer),
            0 => (home, boot, serial).serialize(serializer),
            _ => (home | HAS_NONCE, boot, serial, nonce).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for RunId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => Self::deserialize(deserializer),
            false => deserializer.deserialize_tuple(4, BinaryVisitor),
        }
    }
}

struct BinaryVisitor;

impl<'de> Visitor<'de> for BinaryVisitor {
    type Value = RunId;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a run's id")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<RunId, A::Error> {
        let short = || de::Error::custom("a run's id is cut short");
        let first: u32 = fields.next_element()?.ok_or_else(short)?;
        let home = NodeId((first & !HAS_NONCE).try_into().map_err(de::Error::custom)?);
        let mut next = || fields.next_element::<u64>()?.ok_or_else(short);
        let (boot, serial) = (next()?, next()?);
        Ok(RunId { home, boot, serial, nonce: if first & HAS_NONCE == 0 { 0 } else { next()? } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: RunId = RunId { home: NodeId(300), boot: 0xabc, serial: 17, nonce: 0 };
    const NEW: RunId = RunId { nonce: 0xf00d, ..OLD };

    #[test]
    fn a_run_id_has_one_spelling() {
        assert_eq!("12c-abc-11".parse(), Ok(OLD));
        assert_eq!("12c-abc-11-000000000000f00d".parse(), Ok(NEW));
        let others = "2-abc 2-abc-11-0 02-abc-11 2-ABC-11 10000-abc-11 2-abc-11-f00d 2-abc-11-";
        for other in others.split(' ').chain(["", "2-abc-11-0000000000000000"]) {
            assert_eq!(other.parse::<RunId>(), Err(()), "{other}");
        }
    }

    #[test]
    fn ids_of_format_1_are_read_beside_new_ones() {
        let stored = postcard::to_stdvec(&(300u16, 0xabcu64, 17u64, NEW, "more")).unwrap();
        assert_eq!(postcard::from_bytes(&stored), Ok((OLD, NEW, "more")));
        let json =
            format!(r#"[{{"home": 300, "boot": 2748, "serial": 17}}, {}]"#, serde_json::json!(NEW));
        assert_eq!(serde_json::from_str::<[RunId; 2]>(&json).unwrap(), [OLD, NEW]);
    }
}
