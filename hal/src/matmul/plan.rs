//! The algorithm that a device has settled on for each problem.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_base::error::Result;

use crate::allocator::{Allocation, NoGrowth};
use crate::matmul::describe::Terms;
use crate::matmul::matrix::Matrix;
use crate::matmul::tune;
use crate::platform::DEFAULT_TIMEOUT;
use crate::raw::{MatmulAlgorithm, MatmulOperands, MatmulProblem};
use crate::stream::queue::Stream;
use crate::view::View;

/// A problem, and whether it is tuned.
type Key = (MatmulProblem, bool);

#[derive(Default)]
struct Plans(Mutex<FxHashMap<Key, Plan>>);

#[derive(Clone, Copy)]
enum Plan {
    /// Other threads wait: one that went on could queue work that keeps this one's code from loading.
    Building,
    Ready(Option<MatmulAlgorithm>),
}

/// The right to build a plan, which passes to another thread unless it is finished.
struct Claim<'a> {
    plans: &'a Plans,
    key: Key,
    outcome: Option<Plan>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut plans = self.plans.0.lock();
        match self.outcome {
            Some(plan) => plans.insert(self.key, plan),
            None => plans.remove(&self.key),
        };
    }
}

impl Stream {
    /// Queues a multiply that has passed its checks, or says that the library has no algorithm for it.
    pub(crate) fn run_plan(
        &self,
        problem: &MatmulProblem,
        out: Matrix<'_>,
        terms: &Terms<'_>,
    ) -> Result<bool> {
        let (plans, key) = (self.device().extension::<Plans>(), (*problem, terms.tuned));
        let look_up = || match plans.0.lock().entry(key) {
            Entry::Occupied(plan) => Some(*plan.get()).filter(|plan| matches!(plan, Plan::Ready(_))),
            Entry::Vacant(slot) => Some(*slot.insert(Plan::Building)),
        };
        let what = &"another thread to build the plan";
        let plan = match look_up() {
            Some(plan) => plan,
            None => self.platform().wait_for(what, DEFAULT_TIMEOUT, || Ok(look_up()))?,
        };
        let run = |algorithm: Option<MatmulAlgorithm>, is_first: bool| {
            let Some(algorithm) = algorithm else { return Ok(false) };
            let workspace =
                (algorithm.workspace > 0).then(|| self.scratch(algorithm.workspace)).transpose()?;
            let enqueue = || self.enqueue_matmul(problem, &algorithm, out, terms, workspace.as_ref());
            if is_first { self.platform().when_quiet(self.device().ordinal(), enqueue) } else { enqueue() }
                .map(|()| true)
        };
        if let Plan::Ready(algorithm) = plan {
            return run(algorithm, false);
        }
        let mut claim = Claim { plans: &plans, key, outcome: None };
        let ([m, k], [_, n]) = (problem.a.shape(), problem.b.shape());
        NoGrowth::check(format_args!("a plan for a {m} by {k} by {n} multiply"))?;
        let _span = tracing::debug_span!("build a matmul plan", m, k, n).entered();
        let algorithm = tune::choose(self.device(), problem, terms.tuned)?;
        let solved = run(algorithm, true)?;
        claim.outcome = Some(Plan::Ready(algorithm));
        Ok(solved)
    }

    fn enqueue_matmul(
        &self,
        problem: &MatmulProblem,
        algorithm: &MatmulAlgorithm,
        out: Matrix<'_>,
        terms: &Terms<'_>,
        workspace: Option<&Arc<Allocation>>,
    ) -> Result<()> {
        let address = |operand: Option<Matrix<'_>>| operand.map_or(0, |operand| operand.bytes.address());
        let operands = MatmulOperands {
            alpha: terms.alpha,
            beta: terms.beta,
            a: terms.a.bytes.address(),
            b: terms.b.bytes.address(),
            addend: address(problem.addend.map(|_| terms.addend.unwrap_or(out))),
            bias: address(terms.bias),
            pre_activation: address(terms.pre_activation),
            out: out.bytes.address(),
            workspace: workspace.map_or(0, |workspace| workspace.address),
        };
        let mut usage = terms.usage(out);
        if let Some(workspace) = workspace {
            usage.touch(View::<u8>::new(workspace, 0));
        }
        // SAFETY: the problem was made from these operands, which `usage` keeps, and the algorithm for it.
        self.enqueue(&usage, |backend, stream| unsafe {
            backend.matmul(stream, problem, algorithm, &operands)
        })
    }
}
