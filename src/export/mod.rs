//! Writes a profile in the formats that viewers read.
