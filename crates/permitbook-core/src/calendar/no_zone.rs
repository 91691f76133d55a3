//! Replaces `zone.rs` without the `calendar` feature, so that no calendar window can be created.

use alloc::string::String;

use super::CalendarUnit;

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Zone {}

impl Zone {
    pub(super) fn find(_: &str) -> Result<Self, String> {
        Err("calendar windows require permitbook's `calendar` feature".into())
    }

    pub(super) fn name(&self) -> &str {
        match *self {}
    }

    pub(super) fn find_boundary(&self, _: CalendarUnit, _: i64, _: i64) -> Option<i64> {
        match *self {}
    }
}
