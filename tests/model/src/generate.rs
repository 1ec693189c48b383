use fastrand::Rng;

use crate::{Branch, Kind, Step, Term};

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Number,
    List,
    Other,
}

/// The names that an expression may use.
type Sight = Vec<(String, Type)>;

/// Generates a workflow's steps, output and input.
pub(crate) fn workflow(seed: u64) -> (Vec<Step>, Option<Term>, serde_json::Value) {
    let rng = Rng::with_seed(seed);
    let mut generator =
        Generator { rng, steps_made: 0, indexes: Vec::new(), around: Around::default() };
    let mut sight = vec![("input".to_owned(), Type::Number)];
    let count = generator.rng.usize(1..5);
    let steps = (0..count).map(|_| generator.step(&mut sight, 4)).collect();
    let output = generator.rng.bool().then(|| generator.term(&sight, 2));
    (steps, output, generator.rng.u64(..1000).into())
}

struct Generator {
    rng: Rng,
    steps_made: u32,
    indexes: Vec<String>,
    around: Around,
}

/// What is around the step that is being made.
#[derive(Clone, Copy, Default)]
struct Around {
    attempt: bool,
    catch: bool,
    finally: bool,
    repetition: bool,
}

impl Around {
    /// Returns true if a wait may go in this `try`, where it may or may not be stopped. It must not
    /// then take the signal of a later iteration, or hold up a handler that no signal was sent for.
    fn lets_a_try_wait(self) -> bool {
        self.attempt && !self.catch && !self.finally && !self.repetition
    }
}

impl Generator {
    /// Generates a step, and adds to `sight` what later steps can see of it.
    fn step(&mut self, sight: &mut Sight, depth: u32) -> Step {
        self.steps_made += 1;
        let id = format!("s{}", self.steps_made);
        let leaf = depth == 0 || self.steps_made > 40;
        let (kind, gives) = match self.rng.u32(..if leaf { 100 } else { 200 }) {
            0..10 if self.around.attempt => (self.failure(), Type::Other),
            18..24 if self.around.lets_a_try_wait() => {
                (Kind::Wait(Some(self.indexes.clone())), Type::Number)
            }
            0..4 => (Kind::Wait(Some(self.indexes.clone())), Type::Number),
            10..14 => (Kind::Sleep(1 << self.rng.u32(..12)), Type::Other),
            14..18 => (
                Kind::Child { salt: self.rng.u64(..1000), data: self.term(sight, 1) },
                Type::Number,
            ),
            4..45 => (self.call("digest", sight), Type::Number),
            45..70 => (self.call("spread", sight), Type::List),
            70..80 => (self.call("wrap", sight), Type::Other),
            80..99 => (Kind::Value(self.term(sight, 2)), Type::Other),
            99 => (Kind::Fail, Type::Other),
            100..108 => (Kind::Steps(self.sequence(sight, depth)), Type::Other),
            108..130 => (self.parallel(sight, depth), Type::Other),
            130..146 => (self.switch(sight, depth), Type::Other),
            146..170 => (self.attempt(&id, sight, depth), Type::Other),
            170..179 => (self.repetition(&id, sight, depth), Type::Other),
            _ => (self.foreach(&id, sight, depth), Type::List),
        };
        sight.push((id.clone(), gives));
        Step { id, kind }
    }

    fn sequence(&mut self, sight: &mut Sight, depth: u32) -> Vec<Step> {
        (0..self.rng.usize(1..4)).map(|_| self.step(sight, depth - 1)).collect()
    }

    fn call(&mut self, function: &'static str, sight: &Sight) -> Kind {
        Kind::Call { function, salt: self.rng.u64(..1000), data: self.term(sight, 2) }
    }

    fn parallel(&mut self, sight: &mut Sight, depth: u32) -> Kind {
        let mut branches = Vec::new();
        let mut exports: Vec<Sight> = Vec::new();
        for number in 0..self.rng.usize(1..5) {
            let mut inner = sight.clone();
            inner.extend(exports.iter().filter(|_| self.rng.bool()).flatten().cloned());
            let known = inner.len();
            let step = self.step(&mut inner, depth - 1);
            exports.push(inner.split_off(known));
            let needs = (0..number).filter(|_| self.rng.u32(..4) == 0).collect();
            branches.push(Branch { step, needs, rank: self.rng.u32(..) });
        }
        sight.extend(exports.into_iter().flatten());
        Kind::Parallel(branches)
    }

    fn switch(&mut self, sight: &Sight, depth: u32) -> Kind {
        let count = self.rng.usize(1..4);
        let case = |number| {
            let otherwise = number == count && self.rng.u32(..3) == 0;
            let name = self.name(sight, Some(Type::Number)).filter(|_| !otherwise);
            let when = name.map(|name| Term::Leaves(name, self.rng.u64(..3)));
            (when, self.sequence(&mut sight.clone(), depth))
        };
        Kind::Switch((1..=count).map(case).collect())
    }

    fn foreach(&mut self, id: &str, sight: &Sight, depth: u32) -> Kind {
        let named = self.name(sight, Some(Type::List)).filter(|_| self.rng.bool());
        let list = named.map_or_else(|| self.list(sight, 1), Term::Name);
        let mut inner = sight.clone();
        inner.extend([(format!("{id}_item"), Type::Other), (format!("{id}_index"), Type::Number)]);
        let concurrency = self.rng.bool().then(|| self.rng.u32(1..3));
        self.indexes.push(format!("{id}_index"));
        let steps = self.sequence(&mut inner, depth);
        self.indexes.pop();
        Kind::Foreach { list, concurrency, steps }
    }

    fn repetition(&mut self, id: &str, sight: &Sight, depth: u32) -> Kind {
        let mut inner = sight.clone();
        inner.push((format!("{id}_state"), Type::List));
        let around = self.around;
        self.around.repetition = true;
        let kind =
            Kind::Loop { iterations: self.rng.u64(..4), steps: self.sequence(&mut inner, depth) };
        self.around = around;
        kind
    }

    fn attempt(&mut self, id: &str, sight: &Sight, depth: u32) -> Kind {
        let (around, parts, raises) = (self.around, self.rng.u32(..5), self.rng.u32(..3) == 0);
        let mut part = |catch, finally| {
            self.around = Around { attempt: true, catch, finally, ..around };
            self.sequence(&mut sight.clone(), depth)
        };
        let steps = part(around.catch, around.finally);
        let mut catch = (parts < 4).then(|| part(true, around.finally));
        // What a `finally` sees as `error` depends on timing, so none of its values may come from
        // that.
        let finally = (parts > 1).then(|| part(false, true)).map(|mut steps| {
            steps.insert(0, Step { id: format!("{id}_cleanup"), kind: self.call("digest", sight) });
            steps
        });
        if let Some(steps) = catch.as_mut().filter(|_| raises) {
            steps.push(Step { id: format!("{id}_raise"), kind: Kind::Raise });
        }
        self.around = around;
        Kind::Try { steps, catch, finally }
    }

    fn failure(&mut self) -> Kind {
        match self.rng.u32(..4) {
            0 => Kind::Wait(None),
            1 if self.around.catch => Kind::Raise,
            _ => Kind::Fail,
        }
    }

    fn term(&mut self, sight: &Sight, depth: u32) -> Term {
        match self.rng.u32(..10) {
            0 => Term::Number(self.rng.u64(..100)),
            1 if self.around.catch => Term::Attempts,
            1..5 if depth > 0 => self.list(sight, depth - 1),
            _ => Term::Name(self.name(sight, None).expect("`input` is always in sight")),
        }
    }

    fn list(&mut self, sight: &Sight, depth: u32) -> Term {
        Term::List((0..self.rng.usize(..4)).map(|_| self.term(sight, depth)).collect())
    }

    /// Picks a name in sight. It prefers recent ones, so that values flow on to the output.
    fn name(&mut self, sight: &Sight, of: Option<Type>) -> Option<String> {
        let fitting = sight.iter().rev().filter(|(_, gives)| of.is_none_or(|of| of == *gives));
        let fitting: Vec<_> = fitting.take(if self.rng.bool() { 3 } else { usize::MAX }).collect();
        self.rng.choice(fitting).map(|(name, _)| name.clone())
    }
}
