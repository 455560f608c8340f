//! The promises G1 to G11. Each test's name starts with the promise it checks.

mod atomic;
mod judged;
mod resilient;
mod truthful;
