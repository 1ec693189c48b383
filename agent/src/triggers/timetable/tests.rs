use std::ops::RangeInclusive;

use levada_workflow::Workflow;

use super::*;

/// A coordinator of a schedule that fires each minute, and last looked at it at minute 0.
struct Coordinator {
    schedule: Schedule,
    table: Timetable,
    run_seconds: i64,
    busy_until: i64,
    /// The firings that started runs, in minutes.
    fired: Vec<i64>,
    skipped: Skipped,
}

impl Coordinator {
    fn new(settings: &str, run_seconds: i64) -> Self {
        let yaml = format!("name: t\nsteps: []\nschedules: [{{cron: '* * * * *', {settings}}}]");
        let schedule = Workflow::parse(&yaml, "t".as_ref()).unwrap().schedules.remove(0);
        let (table, fired, skipped) = Default::default();
        Self { schedule, table, run_seconds, busy_until: 0, fired, skipped }
    }

    /// Starts from the stored table, and looks at it every ten seconds.
    fn up(mut self, seconds: RangeInclusive<i64>) -> Self {
        self.table = serde_json::from_value(serde_json::json!(self.table)).unwrap();
        for now in seconds.clone().step_by(10) {
            let is_running = now < self.busy_until;
            let skipped = self.table.advance(&self.schedule, now, *seconds.start(), is_running);
            self.skipped.missed += skipped.missed;
            self.skipped.overlap += skipped.overlap;
            self.skipped.queue_full += skipped.queue_full;
            while let Some(instant) = self.table.due(&self.schedule, now < self.busy_until) {
                self.table.queue.pop_front();
                self.fired.push(instant / 60);
                self.busy_until = now + self.run_seconds;
            }
        }
        self
    }

    /// Returns what fired, and how many were skipped as missed, for overlap and for a full queue.
    fn outcome(self) -> (Vec<i64>, [u64; 3]) {
        (self.fired, self.skipped.by_reason().map(|(_, count)| count))
    }
}

#[test]
fn missed_firings_are_made_up_for_or_counted() {
    let outcome = |settings| Coordinator::new(settings, 0).up(210..=360).outcome();
    assert_eq!(outcome("missed: skip"), (vec![4, 5, 6], [3, 0, 0]));
    assert_eq!(outcome(""), (vec![3, 4, 5, 6], [2, 0, 0]));
    assert_eq!(outcome("missed: all"), (vec![1, 2, 3, 4, 5, 6], [0, 0, 0]));
}

#[test]
fn a_firing_during_a_run_is_skipped_queued_or_allowed() {
    for missed in ["skip", "latest", "all"] {
        let outcome = |overlap| {
            Coordinator::new(&format!("missed: {missed}, overlap: {overlap}"), 90)
                .up(0..=300)
                .outcome()
        };
        assert_eq!(outcome("skip"), (vec![1, 3, 5], [0, 2, 0]));
        assert_eq!(outcome("queue"), (vec![1, 2, 3], [0, 0, 0]));
        assert_eq!(outcome("allow"), (vec![1, 2, 3, 4, 5], [0, 0, 0]));
    }
}

#[test]
fn firings_that_fall_due_during_a_catch_up_join_it() {
    // The only missed firing is still running at minute 2.
    assert_eq!(Coordinator::new("missed: all", 40).up(110..=180).outcome(), (vec![1, 2], [0; 3]));

    let mut coordinator = Coordinator::new("missed: all", 40).up(210..=1190);
    assert_eq!(coordinator.fired, Vec::from_iter(1..=19));
    // Once it has caught up, `overlap: skip` holds again.
    coordinator.run_seconds = 90;
    let (fired, skipped) = coordinator.up(1190..=1320).outcome();
    assert_eq!((&fired[19..], skipped), (&[20, 22][..], [0, 1, 0]));
}

#[test]
fn a_long_catch_up_loses_no_firing_across_restarts() {
    for overlap in ["skip", "queue", "allow"] {
        let coordinator = Coordinator::new(&format!("missed: all, overlap: {overlap}"), 10);
        let coordinator = coordinator.up(180_000..=180_050).up(190_000..=190_100);
        assert!(coordinator.table.is_behind(&coordinator.schedule, 190_100));
        assert!(coordinator.table.queue.len() <= CATCH_UP_BATCH);
        let coordinator = coordinator.up(200_000..=240_000);
        assert!(!coordinator.table.is_behind(&coordinator.schedule, 240_000));
        assert_eq!(coordinator.outcome(), (Vec::from_iter(1..=4000), [0; 3]));
    }
}

#[test]
fn firings_that_find_the_queue_full_are_counted() {
    let coordinator = Coordinator::new("overlap: queue", 1 << 30).up(0..=1200 * 60);
    assert_eq!(coordinator.table.queue.len(), MAX_QUEUED);
    assert_eq!(coordinator.outcome(), (vec![1], [0, 0, 199]));
}

#[test]
fn a_catch_up_that_the_first_release_stored_goes_on() {
    let mut coordinator = Coordinator::new("missed: all", 20);
    coordinator.table =
        serde_json::from_str(r#"{"seen":210,"queue":[120,180],"last":60}"#).unwrap();
    assert_eq!(coordinator.up(230..=360).outcome(), (vec![2, 3, 4, 5, 6], [0; 3]));
}
