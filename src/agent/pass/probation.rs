//! What must hold after an apply for it to stay.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{DAEMON_PATIENCE, Pass};
use crate::agent::approvals::Rulings;
use crate::agent::probes;
use crate::plan::Plan;
use crate::store::Probation;
use crate::traffic::{Direction, Traffic};

/// How long the daemon waits, once, for a probe that has no earlier result to go by.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

impl Pass<'_> {
    /// An earlier apply that is still on probation is undone together with this one.
    pub(super) fn probation(&mut self, plan: &Plan, rulings: &Rulings) -> Option<Probation> {
        let mut probation = self.session.state.probation.clone().unwrap_or_default();
        let may_cut_outbound = plan.may_close().overlaps(&Traffic::going(Direction::Outbound));
        probation.probes.extend(self.passing_probes(may_cut_outbound));
        let now = self.session.now;
        let deadline = rulings.confirm_within().and_then(|within| now.checked_add(within).ok());
        probation.confirm_by = probation.confirm_by.into_iter().chain(deadline).min();
        (probation.confirm_by.is_some() || !probation.probes.is_empty()).then_some(probation)
    }

    /// In the daemon, a probe that is slow now goes by its last result.
    fn passing_probes(&mut self, with_fetch: bool) -> BTreeSet<String> {
        let configured = self.config.verify.iter().map(|probe| probe.name.clone());
        let mut names: BTreeSet<_> =
            configured.chain(with_fetch.then(|| probes::FETCH.into())).collect();

        let agent = &mut *self.session.agent;
        let all_known = names.iter().all(|name| agent.probes.contains_key(name));
        let patience =
            agent.is_daemon.then_some(if all_known { DAEMON_PATIENCE } else { FIRST_PATIENCE });
        agent.probes.extend(probes::run(&self.config, |name| names.contains(name), patience));
        names.retain(|name| {
            agent.probes.entry(name.clone()).or_insert(Err("it did not answer".into())).is_ok()
        });
        names
    }
}
