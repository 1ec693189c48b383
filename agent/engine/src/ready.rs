//! The ops that can run, each with the step whose end led to it.

use std::collections::VecDeque;

use levada_proto::Mark;

use crate::Place;

#[derive(Default)]
pub(crate) struct Ready {
    queue: VecDeque<(Place, Mark)>,
    /// They wait for `Event::Prepared`.
    postponed: Vec<(Place, Mark)>,
    /// The call or wait whose end led to what the engine is doing now. It decides nothing.
    pub cause: Mark,
}

impl Ready {
    pub fn push(&mut self, place: Place) {
        self.queue.push_back((place, self.cause));
    }

    pub fn pop(&mut self) -> Option<Place> {
        let place;
        (place, self.cause) = self.queue.pop_front()?;
        Some(place)
    }

    /// Whether it is the first.
    pub fn postpone(&mut self, place: Place) -> bool {
        self.postponed.push((place, self.cause));
        self.postponed.len() == 1
    }

    pub fn resume(&mut self) {
        self.queue.extend(self.postponed.drain(..));
    }
}

impl Extend<Place> for Ready {
    fn extend<I: IntoIterator<Item = Place>>(&mut self, places: I) {
        places.into_iter().for_each(|place| self.push(place));
    }
}
