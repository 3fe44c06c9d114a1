//! Names, lines and inlined frames for the addresses of a recording.
