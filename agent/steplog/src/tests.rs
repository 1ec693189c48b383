use std::fs;
use std::path::PathBuf;

use levada_proto::{FailureKind, Mark, NodeId, OpId};
use tempfile::TempDir;

use super::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn open(dir: &TempDir, bytes: u64, age: Duration) -> StepLog {
    StepLog::open(
        Some(dir.path()),
        &Limits { steps_bytes: bytes, logs_bytes: bytes, failures_bytes: bytes, age },
    )
    .unwrap()
}

fn run(serial: u64) -> RunId {
    RunId { home: NodeId(1), boot: 7, serial, nonce: 0 }
}

fn source() -> Source<'static> {
    Source {
        step: "count".into(),
        items: [3].as_slice().into(),
        iterations: Default::default(),
        attempt: 1,
    }
}

fn print(step_log: &StepLog, serial: u64, is_durable: bool, text: &str) {
    step_log.add_line(
        run(serial),
        is_durable,
        &Line { source: source(), at: 5, text: text.into(), redrive: 0 },
    );
}

fn printed(step_log: &StepLog, serial: u64, after: Position) -> (Vec<String>, Position) {
    let (mut lines, mut last) = (Vec::new(), after);
    step_log.lines(run(serial), after, |position, line| {
        lines.push(line.text.into_owned());
        last = position;
        ControlFlow::Continue(())
    });
    (lines, last)
}

fn all_printed(step_log: &StepLog, serial: u64) -> Vec<String> {
    printed(step_log, serial, Position::default()).0
}

fn losses(step_log: &StepLog, serial: u64) -> Vec<Loss> {
    Vec::from_iter(step_log.lines(run(serial), Position::default(), |_, _| ControlFlow::Break(())))
}

/// Returns the files of the logs' segments.
fn files(dir: &TempDir) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir.path().join("logs")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("dropped")).collect()
}

fn step(op: u32, after: u32, [queued_at, ended_at]: [u64; 2], outcome: Outcome) -> Step<'static> {
    Step {
        source: source(),
        work: Work::Call { function: "f".into() },
        mark: Mark::of(OpId(op), &[]),
        after: Mark::of(OpId(after), &[]),
        queued_at,
        queue: 0,
        cold_start: 0,
        run: ended_at - queued_at,
        peak_bytes: Some(9),
        input_bytes: 1,
        output_bytes: 2,
        outcome,
        redrive: 0,
    }
}

fn failed() -> Outcome {
    Outcome::Failed(Box::new(Error {
        kind: FailureKind::Timeout,
        class: None,
        message: "late".into(),
    }))
}

#[test]
fn a_reader_goes_on_from_its_position_across_segments_and_a_restart() {
    let dir = TempDir::new().unwrap();
    let (mut seen, mut position) = (Vec::new(), Position::default());
    for start in 0..3 {
        let step_log = open(&dir, 1 << 20, DAY);
        for number in start * 2000..(start + 1) * 2000 {
            print(&step_log, number % 2, true, &format!("{number:60}"));
            if number % 700 == 0 {
                let (lines, last) = printed(&step_log, 1, position);
                seen.extend(lines);
                position = last;
            }
        }
        step_log.maintain();
        assert!(!step_log.needs_maintenance());
    }
    seen.extend(printed(&open(&dir, 1 << 20, DAY), 1, position).0);
    assert_eq!(seen, Vec::from_iter((1..6000).step_by(2).map(|number| format!("{number:60}"))));
    assert!(files(&dir).len() > 3);
}

#[test]
fn the_oldest_give_way_by_size_and_by_age() {
    let dir = TempDir::new().unwrap();
    let step_log = open(&dir, 100_000, DAY);
    for serial in 0..3000 {
        print(&step_log, serial, true, &"x".repeat(100));
        _ = (serial % 100 == 99).then(|| step_log.maintain());
    }
    let bytes: u64 = files(&dir).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((80_000..=100_000).contains(&bytes), "{bytes}");
    assert_eq!([0, 2500, 2999].map(|serial| all_printed(&step_log, serial).len()), [0, 1, 1]);

    let step_log = open(&dir, 100_000, Duration::ZERO);
    assert!(step_log.needs_maintenance());
    step_log.maintain();
    assert_eq!((files(&dir).len(), all_printed(&step_log, 2999).len()), (0, 0));
}

#[test]
fn a_run_that_is_not_durable_touches_no_disk_and_a_size_of_zero_keeps_nothing() {
    let dir = TempDir::new().unwrap();
    for (bytes, is_durable, kept) in [(1 << 20, false, 1), (0, true, 0)] {
        let step_log = open(&dir, bytes, DAY);
        print(&step_log, 1, is_durable, "hello");
        step_log.maintain();
        assert_eq!((all_printed(&step_log, 1).len(), files(&dir).len()), (kept, 0));
    }
}

#[test]
fn damage_anywhere_loses_what_follows_and_invents_nothing() {
    let (dir, lines) = (TempDir::new().unwrap(), ["one", "two", "three"].map(String::from));
    let step_log = open(&dir, 1 << 20, DAY);
    lines.iter().for_each(|line| print(&step_log, 1, true, line));
    step_log.maintain();
    let file = files(&dir).pop().unwrap();
    let whole = fs::read(&file).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        for damaged in [&flipped, &whole[..at]] {
            fs::write(&file, damaged).unwrap();
            let read = all_printed(&open(&dir, 1 << 20, DAY), 1);
            assert!(read.len() < 3 && lines.starts_with(&read), "at {at}: {read:?}");
        }
    }
}

#[test]
fn one_run_cannot_push_out_the_others() {
    let dir = TempDir::new().unwrap();
    let step_log = open(&dir, 16 << 20, DAY);
    print(&step_log, 1, true, "kept");
    (0..30_000).for_each(|_| print(&step_log, 2, true, &"x".repeat(1000)));
    assert_eq!(all_printed(&step_log, 1), ["kept"]);
    assert_eq!(all_printed(&step_log, 2).last().unwrap(), TOO_MUCH);
    assert_eq!([1, 2].map(|serial| losses(&step_log, serial)), [vec![], vec![Loss::RunLimit]]);

    let succeeded = step(1, 0, [0, 1], Outcome::Succeeded);
    (0..MAX_STEPS + 9).for_each(|_| step_log.add_step(run(2), true, &succeeded));
    (0..2000).for_each(|_| step_log.add_step(run(2), true, &step(1, 0, [0, 1], failed())));
    let (steps, losses) = step_log.steps(run(2));
    assert_eq!((steps.len() as u64, losses), (MAX_STEPS + 1000, [Loss::RunLimit].into()));
}

#[test]
fn the_critical_path_follows_causes_whatever_the_clocks_say() {
    let path = |steps: &[Step]| {
        let path = critical_path(steps.iter());
        Vec::from_iter((1..5).filter(|op| path.contains(&(0, Mark::of(OpId(*op), &[])))))
    };
    let done = |op, after, times| step(op, after, times, Outcome::Succeeded);
    // The node of 3 is behind, so 2 seems to end just before 4 begins.
    assert_eq!(
        path(&[
            done(1, 0, [10, 20]),
            done(2, 1, [20, 49]),
            done(3, 1, [0, 30]),
            done(4, 3, [50, 60])
        ]),
        [1, 3, 4]
    );
    let stopped = step(3, 1, [20, 31], Outcome::Cancelled);
    assert_eq!(path(&[done(1, 0, [10, 20]), step(2, 1, [20, 30], failed()), stopped]), [1, 2]);
    assert_eq!(path(&[done(1, 2, [0, 1]), done(2, 1, [0, 1]), done(3, 2, [1, 2])]), [1, 2, 3]);
}

#[test]
fn each_redrive_has_its_own_part_of_the_critical_path_and_the_pause_is_left_out() {
    let of = |redrive, step| Step { redrive, ..step };
    let steps = [
        step(1, 0, [110, 120], Outcome::Succeeded),
        step(2, 1, [120, 130], failed()),
        step(3, 1, [120, 125], Outcome::Succeeded),
        // In the new version, 2 is a short step beside the one that was mended.
        of(1, step(2, 1, [5000, 5001], Outcome::Succeeded)),
        of(1, step(3, 1, [5002, 5020], failed())),
        of(3, step(4, 3, [9000, 9010], Outcome::Succeeded)),
    ];
    let path = critical_path(steps.iter());
    let critical = steps.each_ref().map(|step| path.contains(&step.execution()));
    assert_eq!(critical, [true, true, false, false, true, true]);
    let clock = RunClock::new(100, steps.iter());
    assert_eq!(steps.each_ref().map(|step| clock.start_of(step)), [10, 20, 20, 30, 32, 50]);
    // The steps before a redrive may have been dropped.
    assert_eq!(RunClock::new(100, steps[3..].iter()).start_of(&steps[4]), 2);
}

#[test]
fn exactly_the_runs_that_gave_way_say_so_also_after_a_restart() {
    for is_durable in [true, false] {
        let dir = TempDir::new().unwrap();
        // Odd runs print nothing, and run 0 prints at the start and at the end.
        let check = |step_log: &StepLog| {
            for serial in 1..3000 {
                let is_lost = serial % 2 == 0 && all_printed(step_log, serial).is_empty();
                let expected = Vec::from_iter(is_lost.then_some(Loss::Retention));
                assert_eq!(losses(step_log, serial), expected, "{serial}");
            }
            assert_eq!(all_printed(step_log, 0), ["late"]);
            assert_eq!(losses(step_log, 0), [Loss::Retention]);
        };
        let step_log = open(&dir, 20_000, DAY);
        for serial in (0..3000).step_by(2) {
            print(&step_log, serial, is_durable, "early");
        }
        print(&step_log, 0, is_durable, "late");
        check(&step_log);
        step_log.maintain();
        if is_durable {
            // With a smaller size, segments are dropped that this start has never read.
            check(&open(&dir, 10_000, DAY));
            open(&dir, 10_000, DAY).maintain();
            check(&open(&dir, 10_000, DAY));
            open(&dir, 10_000, Duration::ZERO).maintain();
            assert_eq!(losses(&open(&dir, 10_000, DAY), 2998), [Loss::Retention]);
        }
    }
}

#[test]
fn lines_that_the_disk_refuses_are_reported() {
    let dir = TempDir::new().unwrap();
    let step_log = open(&dir, 8000, DAY);
    fs::write(dir.path().join("logs"), "a file in the folder's place").unwrap();
    print(&step_log, 1, true, &"x".repeat(2000));
    step_log.maintain();
    assert_eq!((all_printed(&step_log, 1).len(), losses(&step_log, 1)), (0, vec![Loss::Disk]));

    fs::remove_file(dir.path().join("logs")).unwrap();
    assert!(step_log.needs_maintenance());
    step_log.maintain();
    assert_eq!(losses(&open(&dir, 8000, DAY), 1), [Loss::Disk]);
}

#[test]
fn the_list_of_losses_is_bounded_and_admits_what_it_has_forgotten() {
    let dir = TempDir::new().unwrap();
    let (step_log, last) = (open(&dir, 1 << 20, DAY), 3 * losses::MAX_BLOCKS as u64 * 64);
    (0..=last).step_by(64).for_each(|serial| step_log.note_rate_limit(run(serial), true));
    step_log.maintain();
    let file = dir.path().join("logs/dropped");
    assert!(file.metadata().unwrap().len() < 8 * losses::MAX_BLOCKS as u64);
    let step_log = open(&dir, 1 << 20, DAY);
    assert_eq!(
        [0, last - 1, last].map(|serial| losses(&step_log, serial)),
        [vec![Loss::Unknown], vec![], vec![Loss::RateLimit]]
    );

    fs::write(&file, &fs::read(&file).unwrap()[..100]).unwrap();
    assert_eq!(losses(&open(&dir, 1 << 20, DAY), last), []);
}

#[test]
fn segments_of_format_1_open_whole_as_redrive_0() {
    let dir = TempDir::new().unwrap();
    let step_entry = b"4\x00\x00\x00\xc6\xdcoy\
        \x01\x07\x02\x01\x05count\x01\x03\x00\x01\x00\x01f\
        \xf0\xfd\xd1\xc1\xf6\xa2\xda\xf5[\x91\xdb\xdc\xb6\x87\xcd\xb4\xab\xf4\x01\
        \n\x00\x00\x14\x01\t\x01\x02\x03\x01\x00\x04late";
    let line_entry =
        b"\x11\x00\x00\x00\x1b\x88\xdb \x01\x07\x02\x05count\x01\x03\x00\x01\x05\x02\xc3\xa9";
    for (folder, entry) in [("steps", &step_entry[..]), ("logs", line_entry)] {
        fs::create_dir(dir.path().join(folder)).unwrap();
        let segment = [b"levada chronicle 1\n", entry, entry].concat();
        fs::write(dir.path().join(folder).join("1"), segment).unwrap();
    }
    let step_log = open(&dir, 1 << 20, DAY);
    let old_step = step(1, 0, [10, 30], failed());
    let old_line = Line { source: source(), at: 5, text: "é".into(), redrive: 0 };
    let (new_step, new_line) =
        (Step { redrive: 1, ..old_step.clone() }, Line { redrive: 1, ..old_line.clone() });
    step_log.add_step(run(2), true, &new_step);
    step_log.add_line(run(2), true, &new_line);
    step_log.maintain();

    let (step_log, mut lines) = (open(&dir, 1 << 20, DAY), Vec::new());
    step_log.lines(run(2), Position::default(), |_, line| {
        lines.push(line);
        ControlFlow::Continue(())
    });
    assert_eq!(
        format!("{:?}", (step_log.steps(run(2)).0, lines)),
        format!("{:?}", ([&old_step, &old_step, &new_step], [&old_line, &old_line, &new_line]))
    );
}

#[test]
fn format_2_is_as_it_was_written() {
    let mut bytes = segment::HEADER.to_vec();
    segment::append(
        &mut bytes,
        run(2),
        &Some(Step { redrive: 6, ..step(1, 0, [10, 30], failed()) }),
    );
    segment::append(
        &mut bytes,
        run(2),
        &Line { source: source(), at: 5, text: "é".into(), redrive: 6 },
    );
    assert_eq!(
        bytes,
        b"levada chronicle 2\n5\x00\x00\x00\xe1\x42\x1f\x49\
        \x01\x07\x02\x01\x05count\x01\x03\x00\x01\x00\x01f\
        \xf0\xfd\xd1\xc1\xf6\xa2\xda\xf5[\x91\xdb\xdc\xb6\x87\xcd\xb4\xab\xf4\x01\
        \n\x00\x00\x14\x01\t\x01\x02\x03\x01\x00\x04late\x06\x12\x00\x00\x00\xdc\x58\x24\xb1\
        \x01\x07\x02\x05count\x01\x03\x00\x01\x05\x02\xc3\xa9\x06"
    );
}

fn fail(step_log: &StepLog, serial: u64, item: u32, trace: &str, large: Option<&[u8]>) {
    let error = Error { kind: FailureKind::Exception, class: None, message: "no".into() };
    let step = Step {
        source: source(),
        work: Work::Sleep,
        mark: Mark::of(OpId(1), &[item]),
        after: Mark::default(),
        queued_at: 0,
        queue: 0,
        cold_start: 0,
        run: 0,
        peak_bytes: None,
        input_bytes: 0,
        output_bytes: 0,
        outcome: Outcome::Failed(error.into()),
        redrive: 0,
    };
    let trace = Some(trace.to_owned());
    let attempt = FailedAttempt { step, trace, data: None, arguments: None, large: None };
    let snapshot = |bytes: &[u8]| Snapshot::of(&levada_proto::Value::Bytes(bytes.to_vec().into()));
    let large = large.map(|bytes| move || snapshot(bytes).ok());
    step_log.failures.add(run(serial), true, attempt, large);
    step_log.failures.write();
}

/// Returns the first byte of each failed attempt's large arguments, and the run's losses.
fn kept(step_log: &StepLog, serial: u64) -> (Vec<Option<u8>>, Vec<Loss>) {
    let mut positions = Vec::new();
    let losses = step_log.failures.read(run(serial), |position, _| positions.push(position));
    let first_byte = |position| {
        assert!(step_log.failures.arguments(run(serial + 1), position).is_none());
        let value = step_log.failures.arguments(run(serial), position)?.to_value().unwrap();
        let levada_proto::Value::Bytes(blob) = value else { panic!("{value:?}") };
        Some(blob.contents().unwrap()[0])
    };
    (positions.into_iter().map(first_byte).collect(), losses.into_iter().collect())
}

#[test]
fn retries_share_large_arguments_which_push_out_no_trace() {
    let dir = TempDir::new().unwrap();
    let step_log = open(&dir, 400_000, DAY);
    let files = || fs::read_dir(dir.path().join("arguments")).unwrap().count();
    for byte in [1, 1, 1, 2] {
        fail(&step_log, 1, 0, "trace", Some(&[byte; 90_000]));
    }
    assert_eq!(files(), 2);
    let step_log = open(&dir, 400_000, DAY);
    assert_eq!(kept(&step_log, 1), ([1, 1, 1, 2].map(Some).into(), vec![]));
    (0..2).for_each(|item| fail(&step_log, 5, item, "trace", Some(&[9; 90_000])));
    assert_eq!(kept(&step_log, 1), (vec![None, None, None, Some(2)], vec![Loss::Retention]));
    assert_eq!(kept(&step_log, 5), (vec![Some(9); 2], vec![]));
}

#[test]
fn one_run_cannot_push_out_the_failures_of_the_others() {
    let dir = TempDir::new().unwrap();
    let step_log = open(&dir, 80 << 20, DAY);
    fail(&step_log, 1, 0, "trace", None);
    let trace = "x".repeat(1 << 20);
    (0..30).for_each(|item| fail(&step_log, 5, item, &trace, None));
    assert!(!step_log.failures.admit(run(5), true) && step_log.failures.admit(run(1), true));
    assert_eq!(kept(&step_log, 5), (vec![None; 15], vec![Loss::RunLimit]));
    assert_eq!(kept(&step_log, 1), (vec![None], vec![]));
}
