#!/bin/sh
# Writes the fixture of the format version that the release binary writes, and the live report beside it.
# Run it as root, after `cargo xtask test`, with a JDK that has USDT probes on the PATH.
set -eu
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
(sleep 2; echo go; sleep 2) | target/release/jvmprobe --trace 'Awkward*,*=.run' --budget off --slow 100ms --latency \
    --alloc --objects -o "$scratch/run.jvmprobe" -o "$scratch/run.json" -- java -cp target/java Awkward
version=$(od -An -tu4 -j8 -N4 "$scratch/run.jvmprobe" | tr -d ' ')
cp "$scratch/run.jvmprobe" "tests/recordings/version-$version.jvmprobe"
gzip -9n < "$scratch/run.json" > "tests/recordings/version-$version.json.gz"
rm -r "$scratch"
