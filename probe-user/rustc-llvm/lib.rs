//! Empty on purpose: the build script adds rustc's own libLLVM to whatever links this crate.
