//! From what is desired, what is live and what was last seen, to what may change and what must wait.

mod adoption;
pub mod advice;
mod alerts;
mod apply;
mod approval;
mod catch_up;
mod change;
mod compare;
pub mod counting;
mod decide;
mod demands;
mod description;
mod desired;
mod direction;
mod drift;
mod drops;
mod emergency;
mod feeds;
mod groups;
pub mod hand_edits;
mod history;
mod impact;
mod likeness;
pub mod listing;
mod member_edits;
mod members;
mod merge;
mod nearest;
mod observe;
mod ownership;
pub mod pin_advice;
mod pin_health;
pub mod pins;
mod planner;
pub mod records;
mod reviewed;
mod rollback;
mod routing;
mod safety;
pub mod shadows;
mod shared_limits;
mod shares;
mod staged;
mod steps;
mod unit_changes;
mod units;
mod upgrade;

pub use alerts::Alerts;
pub use approval::{
    Approval, ApprovalFile, Commits, Ledger, Signature, SignedFile, Target, Warrant,
};
pub use change::{Kind, Line, Scope};
pub use compare::{changed_sets, differs_in_policy, distance, gained, is_same_record};
pub use decide::*;
pub use demands::Demands;
pub use description::{Besides, connections};
pub use desired::Desired;
pub use direction::infer_direction;
pub use drops::{Drops, drops};
pub use emergency::Emergency;
pub use feeds::Feeds;
pub use history::History;
pub use impact::{Impact, Impacts, baseline, counters, effect_on_connections};
pub use members::members_digest;
pub use nearest::nearest_allow;
pub use observe::{Observation, Seen, rule_counts};
pub use ownership::recall;
pub use planner::{Plan, Unattended, check_sets};
pub use rollback::roll_back;
pub use routing::{Routed, Routing};
pub use staged::{Id, Item, Staged};

#[cfg(test)]
mod tests;
