//! From what is desired, what is live and what was last seen, to what may change and what must wait.

mod adoption;
pub mod advice;
mod alerts;
mod apply;
mod approval;
mod change;
mod compare;
pub mod counting;
mod decide;
mod desired;
mod drift;
mod emergency;
mod feeds;
mod groups;
pub mod hand_edits;
mod impact;
mod lint;
mod member_edits;
mod members;
mod merge;
mod observe;
mod ownership;
pub mod pin_advice;
mod pin_health;
pub mod pins;
mod planner;
pub mod records;
mod rollback;
mod safety;
mod shared_limits;
mod staged;
mod unit_changes;
mod units;
mod upgrade;

pub use alerts::Alerts;
pub use approval::{Approval, ApprovalFile, Ledger, Target};
pub use change::{Kind, Line};
pub use compare::{changed_sets, differs_in_policy, distance, gained, is_same_record};
pub use decide::*;
pub use desired::Desired;
pub use emergency::Emergency;
pub use feeds::Feeds;
pub use impact::{Impact, counters};
pub use lint::lint;
pub use observe::{Observation, Seen, rule_counts};
pub use ownership::recall;
pub use planner::{Plan, Unattended, check_sets};
pub use rollback::roll_back;
pub use staged::{Id, Item, Staged};

#[cfg(test)]
mod tests;
