use jiff::Timestamp;
use levada_workflow::Firings;

use crate::valid;

/// Here 02:00 becomes 03:00 at 01:00 UTC on 29 March 2026, and 03:00 becomes 02:00 then on 25 October.
const BERLIN: &str = "Europe/Berlin";

fn schedule(cron: &str, zone: &str) -> Firings {
    valid(&format!("name: t\nschedules: [{{cron: '{cron}', timezone: {zone}}}]\nsteps: []"))
        .schedules
        .remove(0)
        .firings
}

fn second(time: &str) -> i64 {
    time.parse::<Timestamp>().unwrap().as_second()
}

/// Each as its day and time in UTC.
fn firings(cron: &str, zone: &str, after: &str, upto: &str) -> Vec<String> {
    let show = |at| Timestamp::from_second(at).unwrap().strftime("%d %H:%M").to_string();
    schedule(cron, zone).between(second(after), second(upto)).map(show).collect()
}

#[test]
fn a_schedule_fires_once_across_both_changes_of_daylight_saving_time() {
    let daily = "30 2 * * *";
    assert_eq!(
        firings(daily, BERLIN, "2026-03-28T00:00Z", "2026-03-31T00:00Z"),
        ["28 01:30", "29 01:00", "30 00:30"]
    );
    assert_eq!(
        firings(daily, BERLIN, "2026-10-24T00:00Z", "2026-10-27T00:00Z"),
        ["24 00:30", "25 00:30", "26 01:30"]
    );
    assert_eq!(
        firings("0,30 1-3 * * *", BERLIN, "2026-10-24T23:45Z", "2026-10-25T02:00Z"),
        ["25 00:00", "25 00:30", "25 02:00"]
    );
    assert_eq!(
        firings("*/30 * * * *", BERLIN, "2026-03-29T00:00Z", "2026-03-29T01:30Z"),
        ["29 00:30", "29 01:00", "29 01:30"]
    );
    // A coordinator that starts in the repeated hour does not fire again.
    assert_eq!(firings(daily, BERLIN, "2026-10-25T01:10Z", "2026-10-26T00:00Z"), [""; 0]);
    assert_eq!(
        firings("15 2 * * *", "Australia/Lord_Howe", "2026-10-03T00:00Z", "2026-10-04T00:00Z"),
        ["03 15:30"]
    );
}

#[test]
fn an_interval_goes_on_through_the_repeated_hour() {
    let night = |cron| firings(cron, BERLIN, "2026-10-24T23:45Z", "2026-10-25T02:00Z");
    assert_eq!(night("*/30 * * * *"), ["25 00:00", "25 00:30", "25 01:00", "25 01:30", "25 02:00"]);
    assert_eq!(night("*/30 2 * * *"), ["25 00:00", "25 00:30", "25 01:00", "25 01:30"]);
    for hourly in ["@hourly", "0 * * * *", "0 0 * * * *", "0 0-23 * * *"] {
        assert_eq!(night(hourly), ["25 00:00", "25 01:00", "25 02:00"], "{hourly}");
    }
    // Lord Howe repeats half an hour, from 15:00 UTC.
    let changes = [(BERLIN, "2026-10-25T01:00Z"), ("Australia/Lord_Howe", "2026-04-04T15:00Z")];
    for (zone, change) in changes {
        let (often, change) = (schedule("*/10 * * * *", zone), second(change));
        for instant in change - 4000..change + 4000 {
            assert_eq!(often.next_after(instant), Some(instant / 600 * 600 + 600), "{zone}");
        }
    }
}

#[test]
fn a_starred_day_or_weekday_means_that_both_must_match() {
    // The Mondays of June 2026 are the 1st, 8th, 15th, 22nd and 29th.
    let days = |cron| {
        let all = firings(cron, "UTC", "2026-06-01T00:00Z", "2026-07-01T00:00Z");
        Vec::from_iter(all.iter().map(|firing| firing[..2].parse::<u8>().unwrap()))
    };
    assert_eq!(days("0 9 */2 * mon"), [1, 15, 29]);
    assert_eq!(days("0 0 9 */2 * mon"), [1, 15, 29]);
    assert_eq!(days("0 9 1-7 * */7"), [7]);
    assert_eq!(days("0 9 * * mon"), [1, 8, 15, 22, 29]);
    assert_eq!(days("0 9 */10 * *"), [1, 11, 21]);
    assert_eq!(days("0 9 1-31/10 * mon"), [1, 8, 11, 15, 21, 22, 29]);
    let leap_sunday = schedule("0 0 29 2 */7", "UTC").next_after(second("2005-01-01T00:00Z"));
    assert_eq!(leap_sunday, Some(second("2032-02-29T00:00Z")));
}

#[test]
fn firings_are_found_and_counted_without_going_through_all() {
    let now = second("2030-06-01T00:00:00Z");
    let (often, rare) = (schedule("* * * * * *", "UTC"), schedule("0 0 29 2 *", "UTC"));
    assert_eq!((often.latest(0, now), often.count(0, now)), (Some(now), now as u64));
    assert_eq!((rare.latest(0, now), rare.count(0, now)), (Some(second("2028-02-29T00:00Z")), 15));
    assert_eq!((rare.latest(now - 9999, now), rare.count(now - 9999, now)), (None, 0));
}

#[test]
fn the_count_agrees_with_the_firings_around_changes_of_the_clock() {
    let changes = [
        (BERLIN, "2026-03-29T01:00Z"),
        (BERLIN, "2026-10-25T01:00Z"),
        ("Australia/Lord_Howe", "2026-04-04T15:00Z"),
        // These change at midnight, and Samoa left out a whole Friday.
        ("America/Santiago", "2022-04-03T03:00Z"),
        ("America/Santiago", "2022-09-11T04:00Z"),
        ("Pacific/Apia", "2011-12-30T10:00Z"),
    ];
    let crons = ["*/7 * * * *", "5,50 10,40 0-3,23 * * *", "30 2 * * *", "15 * * * fri,sun"];
    for (zone, change) in changes.map(|(zone, change)| (zone, second(change))) {
        for (cron, firings) in crons.map(|cron| (cron, schedule(cron, zone))) {
            for (after, upto) in [(-200_000, 200_000), (-1, 0), (0, 2405), (-1795, 90_000)] {
                let (after, upto) = (change + after, change + upto);
                let listed = firings.between(after, upto).count() as u64;
                assert_eq!(firings.count(after, upto), listed, "{cron} in {zone} after {after}");
            }
        }
    }
}
