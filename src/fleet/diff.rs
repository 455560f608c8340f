//! The plan of every host between two versions of a source.

use jiff::Timestamp;

use super::admit::first_error;
use super::chain::pinned;
use super::changes::Changes;
use super::groups::{Effect, Group, Groups, Share};
use super::slice::Variants;
use super::{Fleet, Hosts, Whom, roster};
use crate::input::Problem;
use crate::plan::{Feeds, Unattended};
use crate::policy::Pin;
use crate::policy::hosts::{Labels, Selector};
use crate::source::Source;
use crate::text::at_most;
use crate::traffic::Traffic;

/// Planning goes on host by host until plans times rules comes to this.
const WORK_FOR_EXACTNESS: usize = 30_000;
/// The effect of each item is worked out until items times rules comes to this.
const WORK_FOR_WORDS: usize = 300_000;

/// What the hosts' config says, and the time.
pub struct Terms<'a> {
    pub pins: &'a [Pin],
    pub feeds: Feeds,
    pub unattended: Unattended,
    pub now: Timestamp,
}

/// Which hosts to look at.
#[derive(Default)]
pub struct View {
    /// Those that have these labels.
    pub labels: Labels,
    /// All labels of the one host that is meant, if one may be.
    pub host: Option<Labels>,
}

#[derive(Default)]
pub struct Difference {
    pub opens: Vec<Effect>,
    pub closes: Vec<Effect>,
    /// Those that open anything come first.
    pub groups: Vec<Group>,
    /// The hosts outside the view that change too.
    pub others: Option<Whom>,
    /// The hosts that refuse one of the versions, and so have no plan between them.
    pub unknown: Option<Whom>,
    /// The hosts on which anything waits.
    pub waiting: Vec<Selector>,
    /// Whether something that waits would close more if it were not for a pin.
    pub leans_on_pins: bool,
    pub warnings: Vec<Problem>,
}

/// Fails if `new` is invalid on any host.
pub fn diff(
    old: &Source,
    new: &Source,
    view: &View,
    terms: &Terms<'_>,
) -> Result<Difference, Problem> {
    first_error(new).map_or(Ok(()), Err)?;
    let mut warnings = Vec::new();
    let [before, after] = roster::populations([old, new], view, &mut warnings);
    let fleets @ [old, new] = [&Fleet::new(old, before), &Fleet::new(new, after)];
    warnings.extend(new.blurred().into_iter().chain(roster::unreviewed(fleets)));
    warnings.extend(old.weakened_guards(new));

    let (population, selector) = (&new.population, Selector::of_labels(&view.labels));
    let in_view = &old.population.select(&selector) | &population.select(&selector);
    let unknown =
        Traffic::union_of(fleets.into_iter().flat_map(Fleet::clashes).map(|(_, hosts)| hosts));
    let one = view.host.as_ref().filter(|_| !population.is_listed());
    let one = one.map_or(Traffic::NOTHING, |labels| population.exactly(labels));

    let entries = fleets.map(|fleet| fleet.entries(&fleet.source.rules));
    let changes = Changes::new(fleets, &entries, terms.now);
    let changed = &changes.hosts() | &unknown;
    let groups = plan(&changes, &(&(&changed & &in_view) - &unknown), &one, terms)?;
    let whom = |hosts: Hosts| (!hosts.is_empty()).then(|| population.whom(&hosts));
    Ok(Difference {
        opens: groups.effects(|effect| &effect.opens, population),
        closes: groups.effects(|effect| &effect.closes, population),
        waiting: population.selectors(&groups.waiting()),
        others: whom(&changed - &in_view),
        unknown: whom(&unknown & &in_view),
        leans_on_pins: pinned(terms.pins).iter().any(|(_, traffic)| groups.may_close(traffic)),
        groups: groups.finish(&one, population),
        warnings,
    })
}

/// The host that is `one` is planned by itself, so its plan is always exact.
fn plan(
    changes: &Changes<'_>,
    hosts: &Hosts,
    one: &Hosts,
    terms: &Terms<'_>,
) -> Result<Groups, Problem> {
    let (slices, mut others) = (changes.slices(hosts, one)?, changes.backdrops());
    let (mut groups, mut room) = (Groups::default(), at_most(WORK_FOR_WORDS));
    for slice in &slices {
        let Variants { backdrops, is_exact, weight } =
            others.of(slice, WORK_FOR_EXACTNESS / slices.len());
        for (hosts, backdrop) in backdrops {
            let outcome = slice.plan(backdrop, terms, room > 0)?;
            room = room.saturating_sub(outcome.plan.staged.items.len() * weight);
            groups.add(outcome, Share { hosts, region: slice.region.clone(), is_exact });
        }
    }
    Ok(groups)
}
