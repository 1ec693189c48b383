use super::*;

const START: Duration = Duration::from_millis(50);

enum Due {
    Started,
    Answered,
    Gone,
    /// A pipelined call has waited too long.
    Overdue(usize),
}

/// A node in virtual time, whose instances take `START` to start.
struct Node {
    scaler: Scaler<usize>,
    now: Time,
    due: Vec<(Time, InstanceId, Due)>,
    /// For each call, how long it takes and when it ended.
    calls: Vec<(Duration, Option<Time>)>,
    /// Calls that wait in an instance.
    pipelined: Vec<(InstanceId, usize)>,
    most_pipelined: usize,
    starts: usize,
    most_alive: u32,
}

impl Node {
    fn new(slots: u32, max_instances: u32) -> Self {
        let mut scaler = Scaler::new(Capacity { slots, memory_bytes: 100, cores: 32 });
        for (pool, memory_bytes) in [(0, 1), (1, 1), (2, 40), (3, 500)] {
            let grace = Duration::from_secs(1);
            let settings = Settings {
                workflow: "app".into(),
                max_instances,
                memory_bytes,
                grace,
                pipelines: true,
                calls_at_once: 1,
                devices: BTreeMap::new(),
            };
            scaler.add_pool(PoolId(pool), settings);
        }
        let (now, due, calls, pipelined) = Default::default();
        Self { scaler, now, due, calls, pipelined, most_pipelined: 0, starts: 0, most_alive: 0 }
    }

    fn submit(&mut self, pool: u64, count: usize, microseconds: u64) {
        for _ in 0..count {
            self.scaler.submit(PoolId(pool), self.calls.len(), self.now);
            self.calls.push((Duration::from_micros(microseconds), None));
        }
    }

    fn pass(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            while let Some(order) = self.scaler.poll_order() {
                self.obey(order);
            }
            self.most_alive = self.most_alive.max(self.scaler.used.slots);
            let tick =
                self.scaler.next_deadline().unwrap_or(end).min(self.now + Duration::from_secs(1));
            self.due.sort_by_key(|due| std::cmp::Reverse(due.0));
            let Some((at, id, due)) = self.due.pop_if(|due| due.0 < tick.min(end)) else {
                self.now = tick.min(end);
                self.scaler.tick(self.now);
                self.scaler.heard_up_to(self.now, self.now);
                continue;
            };
            self.now = at;
            match due {
                Due::Started => self.scaler.started(id, START, at),
                Due::Gone => self.scaler.gone(id, at),
                Due::Answered => {
                    if let Some(call) = self.scaler.answered(id, None, at) {
                        assert_eq!(self.calls[call].1.replace(at), None, "{call} ran twice");
                    }
                    if let Some(next) =
                        self.pipelined.iter().position(|pipelined| pipelined.0 == id)
                    {
                        let (_, call) = self.pipelined.remove(next);
                        self.due.push((at + self.calls[call].0, id, Due::Answered));
                    }
                }
                Due::Overdue(call) if self.pipelined.contains(&(id, call)) => {
                    let calls = self.take_pipelined(id);
                    self.scaler.given_back(id, &calls, at);
                }
                Due::Overdue(_) => {}
            }
        }
    }

    fn obey(&mut self, order: Order<usize>) {
        let (delay, id, due) = match order {
            Order::Start(id, _) => {
                self.starts += 1;
                (START, id, Due::Started)
            }
            Order::Run(id, call) => (self.calls[call].0, id, Due::Answered),
            Order::Pipeline(id, call) => {
                self.pipelined.push((id, call));
                self.most_pipelined = self.most_pipelined.max(self.pipelined.len());
                (PIPELINE_PATIENCE, id, Due::Overdue(call))
            }
            Order::Begin(_) | Order::Withdraw(_) | Order::Sample(_) | Order::Cancel(..) => return,
            Order::Stop(id) => {
                self.take_pipelined(id);
                self.due.retain(|due| due.1 != id);
                (Duration::from_millis(1), id, Due::Gone)
            }
        };
        self.due.push((self.now + delay, id, due));
    }

    fn take_pipelined(&mut self, id: InstanceId) -> Vec<usize> {
        self.pipelined
            .extract_if(.., |pipelined| pipelined.0 == id)
            .map(|pipelined| pipelined.1)
            .collect()
    }

    /// Makes a node with one idle instance of pool 0, whose calls are known to take this long.
    fn warmed(microseconds: u64) -> Self {
        let mut node = Self::new(64, u32::MAX);
        node.submit(0, 1, microseconds);
        node.pass(0.1);
        node
    }

    fn ended(&self) -> usize {
        self.calls.iter().filter(|call| call.1.is_some()).count()
    }
}

#[test]
fn slow_calls_run_side_by_side() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 16, 1_000_000);
    node.pass(1.25);
    assert_eq!((node.ended(), node.starts), (16, 16));
    node.submit(0, 17, 1_000_000);
    node.pass(1.06);
    assert_eq!((node.ended(), node.starts), (33, 17));
}

#[test]
fn quick_calls_wait_for_a_warm_instance() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 500, 30);
    node.pass(0.1);
    assert_eq!((node.ended(), node.starts), (500, 1));
}

#[test]
fn a_long_queue_gets_no_more_instances_than_the_agent_can_keep_busy() {
    let mut node = Node::warmed(10);
    node.submit(0, 20_000, 10);
    node.pass(0.3);
    assert_eq!((node.ended(), node.starts), (20_001, 2));
}

#[test]
fn an_agent_that_is_behind_does_not_take_its_calls_for_slow() {
    let mut node = Node::warmed(10);
    node.submit(0, 1000, 10);
    let sent = node.now + Duration::from_millis(1);
    node.now += Duration::from_millis(50);
    node.scaler.tick(node.now);
    node.scaler.heard_up_to(sent, node.now);
    assert_eq!(node.scaler.used.slots, 1);
    node.scaler.heard_up_to(node.now, node.now);
    assert_eq!(node.scaler.used.slots, 2);
}

#[test]
fn a_call_that_lost_its_core_for_a_while_starts_no_instance() {
    let mut node = Node::warmed(10);
    node.submit(0, 1, 8000);
    node.submit(0, 500, 10);
    node.pass(0.1);
    assert_eq!((node.ended(), node.starts), (502, 1));
}

#[test]
fn one_long_stall_does_not_fill_the_node() {
    let mut node = Node::warmed(5);
    node.submit(0, 1, 40_000);
    node.submit(0, 5000, 5);
    node.pass(0.2);
    assert_eq!((node.ended(), node.starts), (5002, 2));
}

#[test]
fn a_cluster_of_late_calls_among_many_starts_few_instances() {
    let mut node = Node::warmed(5);
    node.submit(0, 10_000, 5);
    node.pass(0.2);
    node.submit(0, 20, 1000);
    node.submit(0, 5000, 5);
    node.pass(0.2);
    assert_eq!((node.ended(), node.starts), (15_021, 3));
}

#[test]
fn a_quick_function_that_turns_slow_soon_has_an_instance_for_each_call() {
    let mut node = Node::warmed(10);
    node.submit(0, 16, 1_000_000);
    node.pass(1.4);
    assert_eq!((node.ended(), node.starts), (17, 16));
}

#[test]
fn calls_that_have_become_slower_get_more_instances() {
    for earlier in [0, 30_000] {
        let mut node = Node::warmed(5);
        node.submit(0, earlier, 5);
        node.pass(0.3);
        node.submit(0, 500, 5000);
        node.pass(0.3);
        assert_eq!(node.ended(), 501 + earlier);
    }
}

#[test]
fn a_slow_call_in_every_ten_gets_more_instances() {
    let mut node = Node::warmed(20);
    for _ in 0..200 {
        node.submit(0, 9, 20);
        node.submit(0, 1, 10_000);
    }
    node.pass(0.3);
    assert_eq!(node.ended(), 2001);
}

#[test]
fn calls_that_have_become_quick_get_no_more_instances() {
    let mut node = Node::warmed(40_000);
    node.submit(0, 1, 10);
    for _ in 0..100 {
        node.submit(0, 1, 10);
        node.pass(0.001);
    }
    node.submit(0, 1000, 10);
    node.pass(0.1);
    assert_eq!((node.ended(), node.starts), (1102, 1));
}

#[test]
fn calls_that_are_long_overdue_get_their_instances_at_once() {
    let mut node = Node::warmed(10);
    node.submit(0, 1, 5_000_000);
    node.pass(1.0);
    node.submit(0, 15, 5_000_000);
    node.pass(0.02);
    assert_eq!(node.starts, 16);
}

#[test]
fn a_burst_that_comes_again_gets_the_instances_that_once_was_not_worth() {
    for (microseconds, starts) in [(15_000, 3), (5000, 1)] {
        let mut node = Node::warmed(microseconds);
        for burst in 0..20 {
            node.submit(0, 3, microseconds);
            node.pass(0.2);
            assert!(burst > 0 || node.starts == 1);
        }
        assert_eq!((node.ended(), node.starts), (61, starts));
    }
}

#[test]
fn a_stuck_call_does_not_hold_up_the_next() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 100, 30);
    node.submit(0, 1, 100_000_000);
    node.submit(0, 100, 30);
    node.pass(0.25);
    assert_eq!(node.ended(), 200);
}

#[test]
fn the_quicker_its_calls_the_more_are_pipelined_in_an_instance() {
    for (microseconds, most_pipelined) in [(1, 31), (60, 4), (300, 0)] {
        let mut node = Node::warmed(microseconds);
        node.submit(0, 40, microseconds);
        node.pass(0.1);
        assert_eq!((node.ended(), node.most_pipelined), (41, most_pipelined));
    }
}

#[test]
fn pipelined_calls_outlive_their_instance() {
    let mut node = Node::warmed(10);
    node.submit(0, 1, 1000);
    node.submit(0, 5, 10);
    node.pass(0.000_1);
    let (instance, _) = node.pipelined[0];
    assert_eq!(node.scaler.lost(instance, node.now), Some(1));
    node.pass(0.1);
    assert_eq!((node.ended(), node.calls[1].1), (6, None));
}

#[test]
fn a_call_cancelled_while_it_waits_in_an_instance_is_never_answered() {
    for head_microseconds in [1000, 500_000] {
        let mut node = Node::warmed(10);
        node.submit(0, 1, head_microseconds);
        node.submit(0, 2, 10);
        node.pass(0.000_1);
        assert!(node.scaler.cancel(PoolId(0), Some(node.pipelined[0].0), 2, node.now));
        node.pass(3.0);
        assert_eq!((node.ended(), node.calls[2].1), (3, None));
        assert!(node.scaler.pipelines.values().all(VecDeque::is_empty));
    }
}

#[test]
fn closing_a_pool_returns_its_pipelined_calls_once() {
    let mut node = Node::warmed(10);
    node.submit(0, 1, 1000);
    node.submit(0, 3, 10);
    node.pass(0.000_1);
    let mut calls = node.scaler.close_pool(PoolId(0));
    calls.sort();
    assert_eq!(calls, [1, 2, 3, 4]);
}

#[test]
fn instances_keep_within_their_maximum_the_slots_and_the_memory() {
    for (pool, slots, max_instances, expected) in
        [(0, 64, 3, 3), (0, 5, 99, 5), (2, 64, 99, 2), (3, 64, 99, 1)]
    {
        let mut node = Node::new(slots, max_instances);
        node.submit(pool, 20, 1_000_000);
        node.pass(21.0);
        assert_eq!((node.ended(), node.most_alive), (20, expected));
    }
}

#[test]
fn a_function_with_a_backlog_shares_the_node() {
    let mut node = Node::new(4, u32::MAX);
    node.submit(0, 1000, 100_000);
    node.pass(1.0);
    node.submit(1, 20, 100_000);
    node.pass(1.4);
    assert!(node.calls[1000..].iter().all(|call| call.1.is_some()));
    assert_eq!(node.most_alive, 4);
    node.pass(27.0);
    assert_eq!(node.ended(), 1020);
}

#[test]
fn more_functions_than_slots_take_turns() {
    let mut node = Node::new(1, u32::MAX);
    node.scaler.set_min_instances(PoolId(0), Some(1), Time::ZERO);
    (0..12).for_each(|call| node.submit(call % 3, 1, 1000));
    node.pass(1.0);
    assert_eq!((node.ended(), node.most_alive), (12, 1));
}

#[test]
fn idle_instances_go_down_to_the_minimum() {
    let mut node = Node::new(64, u32::MAX);
    node.scaler.set_min_instances(PoolId(1), Some(2), Time::ZERO);
    node.submit(0, 8, 1_000_000);
    node.submit(1, 8, 1_000_000);
    for (seconds, alive) in [(30.0, 16), (60.0, 3), (600.0, 2)] {
        node.pass(seconds);
        assert_eq!(node.scaler.used.slots, alive);
    }
}

#[test]
fn a_cancelled_call_has_its_grace_and_no_more() {
    for (microseconds, alive) in [(900_000, 1), (5_000_000, 0)] {
        let mut node = Node::new(64, u32::MAX);
        node.submit(0, 1, microseconds);
        node.pass(0.1);
        assert!(node.scaler.cancel(PoolId(0), Some(InstanceId(1)), 0, node.now));
        node.pass(1.1);
        assert_eq!((node.ended(), node.scaler.used.slots), (0, alive));
    }
}

#[test]
fn a_failed_start_fails_the_queue_and_the_next_call_tries_again() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 3, 1000);
    let Some(Order::Start(id, _)) = node.scaler.poll_order() else { panic!("nothing started") };
    assert_eq!(node.scaler.start_failed(id, node.now), [0, 1, 2]);
    node.submit(0, 1, 1000);
    node.pass(0.1);
    assert_eq!(node.ended(), 1);
}

#[test]
fn a_closed_pool_leaves_nothing() {
    let mut node = Node::new(2, u32::MAX);
    node.submit(0, 5, 1_000_000);
    node.pass(0.5);
    assert_eq!(node.scaler.close_pool(PoolId(0)).len(), 5);
    node.pass(2.0);
    let Scaler { pools, instances, pipelines, used, .. } = &node.scaler;
    assert_eq!((pools.len(), instances.len(), pipelines.len(), used.memory_bytes), (3, 0, 0, 0));
}

#[test]
fn instances_that_die_while_idle_are_replaced_ever_more_slowly() {
    let mut node = Node::new(64, u32::MAX);
    node.scaler.set_min_instances(PoolId(0), Some(1), Time::ZERO);
    for _ in 0..300 {
        node.pass(0.1);
        if let Some(&(_, id)) = node.scaler.pools[&PoolId(0)].idle.first() {
            node.scaler.lost(id, node.now);
        }
    }
    assert_eq!(node.starts, 5);
}

#[test]
fn closing_a_pool_does_not_cut_a_grace_short() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 1, 700_000);
    node.pass(0.1);
    assert!(node.scaler.cancel(PoolId(0), Some(InstanceId(1)), 0, node.now));
    node.scaler.close_pool(PoolId(0));
    for alive in [1, 0] {
        node.pass(0.4);
        assert_eq!(node.scaler.used.slots, alive);
    }
}

#[test]
fn a_new_version_can_prove_itself_on_a_node_that_is_full() {
    let mut node = Node::new(2, u32::MAX);
    node.submit(0, 1000, 100_000);
    node.pass(1.0);
    node.scaler.warm(&[(PoolId(1), 2), (PoolId(2), 2)], node.now);
    let mut waiting = vec![PoolId(1), PoolId(2)];
    for _ in 0..100 {
        node.pass(0.01);
        waiting.retain(|pool| !node.scaler.finish_warming(*pool));
    }
    assert_eq!((waiting, node.most_alive), (vec![], 2));
}

#[test]
fn instances_end_when_no_plan_puts_their_function_here() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 1, 1000);
    node.pass(1.0);
    node.scaler.set_min_instances(PoolId(0), None, node.now);
    node.pass(3.1);
    assert_eq!((node.ended(), node.scaler.used.slots), (1, 0));
}

#[test]
fn a_pool_can_open_again_before_its_instances_have_ended() {
    let mut node = Node::new(64, u32::MAX);
    node.submit(0, 1, 1000);
    node.pass(0.1);
    let settings = node.scaler.pools[&PoolId(0)].settings.clone();
    node.scaler.close_pool(PoolId(0));
    node.scaler.add_pool(PoolId(0), settings);
    node.submit(0, 1, 1000);
    node.pass(0.1);
    assert_eq!((node.ended(), node.scaler.used.slots), (2, 1));
}
