use std::collections::HashSet;

use serde_json::Value;

use super::User;

const BOOKS: usize = 8;
const WORDS_A_BOOK: usize = 80_000;
const SEPARATORS: [&str; 6] = [" ", " ", " ", ", ", ".\r\n", " — "];

/// The totals of some generated texts, which are known without counting the texts again.
pub struct Books {
    distinct: usize,
    /// How often the commonest word, `the`, occurs.
    the: usize,
}

impl Books {
    /// Writes the texts, each about the size of a novel, to the user's folder `books`.
    pub fn write(user: &User) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut used, mut the) = (HashSet::new(), 0);
        for book in 0..BOOKS {
            let mut text = String::new();
            for position in 0..WORDS_A_BOOK {
                // As in a language, a few words are common and most are rare.
                let rank = 20_000f64.powf(random.f64()) as u32;
                used.insert(rank);
                the += usize::from(rank == 1);
                if position > 0 {
                    text += SEPARATORS[random.usize(..SEPARATORS.len())];
                }
                text += &if rank == 1 { "the".into() } else { format!("é{rank:x}") };
            }
            user.write(&format!("books/{book}.txt"), text);
        }
        Self { distinct: used.len(), the }
    }

    /// Checks the output of `examples/wordcount`.
    #[track_caller]
    pub fn assert_counted(&self, output: &Value) {
        assert_eq!(
            [&output["distinct"], &output["words"], &output["top"]["the"]],
            [self.distinct, BOOKS * WORDS_A_BOOK, self.the]
        );
    }
}
