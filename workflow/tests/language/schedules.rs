use jiff::Timestamp;
use levada_workflow::Schedule;

use crate::valid;

fn schedule(cron: &str, zone: &str) -> Schedule {
    valid(&format!("name: t\nschedules: [{{cron: '{cron}', timezone: {zone}}}]\nsteps: []"))
        .schedules
        .remove(0)
}

fn second(time: &str) -> i64 {
    time.parse::<Timestamp>().unwrap().as_second()
}

#[test]
fn a_schedule_fires_once_across_both_changes_of_daylight_saving_time() {
    let firings = |cron, zone, from, upto| {
        let instants = schedule(cron, zone).latest(second(from), second(upto), 100).into_iter();
        instants
            .map(|at| Timestamp::from_second(at).unwrap().strftime("%d %H:%M").to_string())
            .collect::<Vec<_>>()
    };
    let (daily, often, berlin) = ("30 2 * * *", "*/30 * * * *", "Europe/Berlin");
    // 02:00 becomes 03:00 at 01:00 UTC on 29 March, and 03:00 becomes 02:00 then on 25 October.
    assert_eq!(
        firings(daily, berlin, "2026-03-28T00:00Z", "2026-03-31T00:00Z"),
        ["28 01:30", "29 01:00", "30 00:30"]
    );
    assert_eq!(
        firings(daily, berlin, "2026-10-24T00:00Z", "2026-10-27T00:00Z"),
        ["24 00:30", "25 00:30", "26 01:30"]
    );
    assert_eq!(
        firings(often, berlin, "2026-03-29T00:00Z", "2026-03-29T01:30Z"),
        ["29 00:30", "29 01:00", "29 01:30"]
    );
    assert_eq!(
        firings(often, berlin, "2026-10-25T00:00Z", "2026-10-25T02:30Z"),
        ["25 00:30", "25 02:00", "25 02:30"]
    );
    // A keeper that starts in the repeated hour does not fire again.
    assert_eq!(firings(daily, berlin, "2026-10-25T01:10Z", "2026-10-26T00:00Z"), [""; 0]);
    assert_eq!(
        firings("15 2 * * *", "Australia/Lord_Howe", "2026-10-03T00:00Z", "2026-10-04T00:00Z"),
        ["03 15:30"]
    );
}

#[test]
fn the_latest_firings_are_found_without_going_through_all() {
    let now = second("2030-06-01T00:00:00Z");
    assert_eq!(schedule("* * * * * *", "UTC").latest(0, now, 2), [now - 1, now]);
    assert_eq!(schedule("0 0 29 2 *", "UTC").latest(0, now, 1), [second("2028-02-29T00:00Z")]);
}
