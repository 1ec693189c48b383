#[test]
fn every_acknowledged_run_ends_rightly_whatever_fails() {
    let seeds = levada_model::seeds(0..2000);
    let mut counters = levada_sim::run(seeds);
    // About one seed in 1,000 drops a run for a full disk, and this one does.
    counters.extend(levada_sim::run(5566..5567));
    assert!(levada_model::has_few_seeds() || counters.len() == 48, "it met only {counters:#?}");
}

#[test]
fn a_seed_always_plays_the_same() {
    let seeds = levada_model::seeds(0..60);
    assert_eq!(levada_sim::run(seeds.clone()), levada_sim::run(seeds));
}

#[test]
fn a_node_that_gets_stuck_as_the_run_succeeds_leaves_no_state() {
    levada_sim::run(5758..5759);
}

#[test]
fn a_record_whose_write_failed_does_not_come_back_after_its_call_has_run_again() {
    levada_sim::run(62932..62933);
}

#[test]
fn a_child_that_moves_while_its_parent_starts_over_does_not_work_beside_its_successor() {
    levada_sim::run(41341..41342);
}

#[test]
fn a_replaced_home_begins_no_call_of_a_child_that_is_not_durable() {
    levada_sim::run(80669..80670);
}

#[test]
fn an_instance_whose_calls_were_cancelled_while_it_started_gives_way_at_once() {
    levada_sim::run(73422..73423);
}

#[test]
fn a_cancel_does_not_undo_a_failure_whose_handler_has_run() {
    levada_sim::run(144831..144832);
}

#[test]
fn a_redrive_just_after_a_restart_waits_for_the_leases_from_before_it() {
    levada_sim::run(202577..202578);
}

#[test]
fn an_idle_instance_gives_up_the_only_device_when_its_turn_ends() {
    levada_sim::run(178475..178476);
}

#[test]
fn an_unacknowledged_run_that_waits_while_it_moves_in_can_be_cancelled_afterwards() {
    levada_sim::run(292846..292847);
}

#[test]
fn the_items_of_one_foreach_do_not_pass_for_those_of_another_in_a_redrive() {
    levada_sim::run(415919..415920);
}

#[test]
fn a_parent_that_has_moved_in_replaces_the_child_that_its_move_cancelled() {
    levada_sim::run(576017..576018);
}

#[test]
fn a_step_that_is_redriven_from_gets_a_new_id_though_its_old_call_began_late() {
    levada_sim::run(985822..985823);
}

#[test]
fn a_journal_accepts_no_run_ahead_of_one_that_the_database_has_queued() {
    levada_sim::run(1041..1042);
}

#[test]
fn a_fault_in_the_databases_fence_is_found() {
    let found = (0..20_000).find(|seed| levada_sim::finds_broken_fence(*seed));
    println!("found by seed {}", found.expect("no seed has failed"));
}
