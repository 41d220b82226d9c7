//! Recordings that are cut short, corrupt, foreign or old.
