use std::ops::RangeInclusive;

use levada_workflow::Workflow;

use super::*;

/// A coordinator of a schedule that fires each minute, and last looked at it at minute 0.
struct Coordinator {
    schedule: Schedule,
    table: Timetable,
    pauses: Pauses,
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
        let (table, pauses, fired, skipped) = Default::default();
        Self { schedule, table, pauses, run_seconds, busy_until: 0, fired, skipped }
    }

    /// Starts from the stored table, and looks at it every ten seconds.
    fn up(mut self, seconds: RangeInclusive<i64>) -> Self {
        self.table = serde_json::from_value(serde_json::json!(self.table)).unwrap();
        for now in seconds.clone().step_by(10) {
            let is_running = now < self.busy_until;
            self.skipped +=
                self.table.advance(&self.schedule, &self.pauses, now, *seconds.start(), is_running);
            let is_paused = self.pauses.is_paused();
            while let Some(due) = self.table.due(&self.schedule, is_paused, now < self.busy_until) {
                self.table.start(due);
                self.fired.push(due.instant / 60);
                self.busy_until = now + self.run_seconds;
            }
        }
        self
    }

    /// Returns what fired, and how many were skipped as missed, for overlap and for a full queue.
    fn outcome(self) -> (Vec<i64>, [u64; 3]) {
        (self.fired, [self.skipped.missed, self.skipped.overlap, self.skipped.queue_full])
    }

    fn pause(mut self, second: i64) -> Self {
        assert!(self.pauses.set(true, second));
        self
    }

    fn resume(mut self, second: i64) -> Self {
        assert!(self.pauses.set(false, second));
        self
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

#[test]
fn what_falls_due_in_a_pause_is_never_made_up_for() {
    for missed in ["skip", "latest", "all"] {
        let paused = || Coordinator::new(&format!("missed: {missed}"), 0).up(0..=120).pause(130);
        let stayed_up = paused().up(120..=320).resume(330).up(330..=420);
        let was_down = paused().resume(330).up(340..=420);
        for coordinator in [stayed_up, was_down] {
            assert_eq!(coordinator.skipped, Skipped { paused: 3, ..Skipped::default() });
            assert_eq!(coordinator.fired, [1, 2, 6, 7]);
        }
    }
}

#[test]
fn an_outage_around_pauses_makes_up_only_for_the_time_between_them() {
    let outcome = |missed| {
        let coordinator = Coordinator::new(&format!("missed: {missed}, overlap: allow"), 0);
        let coordinator = coordinator.pause(130).resume(250).pause(370).resume(490).up(500..=540);
        assert_eq!(coordinator.skipped.paused, 4);
        coordinator.outcome()
    };
    assert_eq!(outcome("skip"), (vec![9], [4, 0, 0]));
    assert_eq!(outcome("latest"), (vec![6, 9], [3, 0, 0]));
    assert_eq!(outcome("all"), (vec![1, 2, 5, 6, 9], [0; 3]));
}

#[test]
fn a_pause_holds_a_catch_up_back_and_loses_none_of_it() {
    let coordinator = Coordinator::new("missed: all", 10).up(18_010..=18_020).pause(18_030);
    let coordinator = coordinator.up(18_030..=24_000).resume(24_010);
    assert_eq!(coordinator.fired, [1, 2]);
    assert_eq!(coordinator.table.owed(&coordinator.schedule, 24_010), Some(24_010));
    let coordinator = coordinator.up(24_010..=30_000);
    assert_eq!(coordinator.skipped, Skipped { paused: 100, ..Skipped::default() });
    assert_eq!(coordinator.fired, Vec::from_iter((1..=300).chain(401..=500)));
}

#[test]
fn firings_that_were_queued_before_their_pause_was_heard_of_are_dropped() {
    let coordinator = Coordinator::new("overlap: queue", 250).up(0..=300);
    let coordinator = coordinator.pause(130).resume(250).up(300..=600);
    assert_eq!((coordinator.fired, coordinator.skipped.paused), (vec![1, 2, 5], 2));
}

#[test]
fn a_backfill_runs_oldest_first_between_the_firings_and_has_none_skipped() {
    let backfilling = |settings| {
        let mut coordinator = Coordinator::new(settings, 20);
        (coordinator.table.seen, coordinator.table.backfill) = (600, [60, 120, 180, 240].into());
        coordinator
    };
    // The third is still running at minute 11.
    let coordinator = backfilling("").up(610..=710);
    assert_eq!(coordinator.table.newest, Some(660));
    assert_eq!(coordinator.outcome(), (vec![1, 2, 3, 11, 4], [0, 0, 0]));
    assert_eq!(backfilling("overlap: allow").up(610..=610).fired, [1, 2, 3, 4]);
    assert_eq!(backfilling("").pause(605).up(610..=900).fired, [1, 2, 3, 4]);
}
