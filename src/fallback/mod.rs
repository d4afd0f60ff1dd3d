//! Answers for reads that the dependency cannot give.

mod answer;
mod last_good;
mod load;
mod plan;

pub use answer::{Answer, Source};
pub use last_good::LastGood;
pub use plan::Fallback;
#[cfg(feature = "deadpool")]
pub(crate) use plan::Unanswered;
