//! Filters, groups and adds up samples.
