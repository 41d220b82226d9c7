//! Takes each record from the kernel's ring buffer to where it belongs.

use super::{Capture, nodes::Place};
use crate::{
    hotspot::{ThreadDescription, decode},
    model::Spot,
};
use probe_common::{
    kernel::{Sample, StackHeader, Text, Thread, ThreadEnded, tag},
    tree::Key,
    walk::Frame,
};
use zerocopy::FromBytes;

fn read<T: FromBytes>(record: &[u8]) -> Option<T> {
    Some(T::read_from_prefix(record).ok()?.0)
}

impl Capture<'_> {
    pub(super) fn drain(&mut self) {
        let records;
        (records, self.is_busy) = self.kernel.records();
        self.jvm.memory.refresh();
        self.walked.prepare(&self.jvm, &self.kernel);
        for record in records {
            self.absorb(&record);
        }
    }

    fn absorb(&mut self, record: &[u8]) -> Option<()> {
        match read(record)? {
            tag::SAMPLE => {
                let sample: Sample = read(record)?;
                let (thread, probe) =
                    (Some(self.threads.id(sample.thread)), self.usdt.as_ref()?.probe_at(&sample));
                let place = Place::of(&self.kernel.trees(), sample.position);
                self.walked.add_sample(place, Spot { thread, probe, ..Spot::default() }, 1);
            }
            tag::STACK => {
                let (header, frames) = StackHeader::read_from_prefix(record).ok()?;
                let frames: Vec<_> =
                    frames.chunks(size_of::<Frame>()).flat_map(Frame::read_from_bytes).collect();
                let stack = self.walked.name(self.target, &self.jvm, &frames);
                let thread = self.threads.id(header.thread);
                self.walked.absorb(&header, thread, &stack, self.weave.as_ref(), &self.kernel);
                self.threads.meet(&self.jvm, header.thread, header.java_thread);
            }
            tag::THREAD_ENDED => {
                let thread = read::<ThreadEnded>(record)?.thread;
                self.update_thread(&thread, None);
                self.threads.ended(thread.inner_tid, thread.seen_ns.saturating_sub(self.started_ns));
            }
            tag => {
                let (header, copied) = Text::read_from_prefix(record).ok()?;
                let text = match header.uncopied_at {
                    0 => copied.get(..header.length as usize)?.to_vec(),
                    address => self.jvm.memory.bytes(address, header.length as usize)?,
                };
                if let tag::CLASS_NAME..=tag::DESCRIPTOR = tag {
                    self.usdt.as_mut()?.name(tag, header.subject as Key, text);
                } else {
                    let (name, daemon) = (decode(&text), tag == tag::DAEMON_THREAD_NAME);
                    let description = ThreadDescription { name, group: None, daemon, may_be_stale: false };
                    self.threads.describe(header.subject, description);
                }
            }
        }
        Some(())
    }

    /// `ended_ns` is the end of the run, once it has come.
    pub(super) fn update_thread(&mut self, thread: &Thread, _ended_ns: Option<u64>) {
        if let dropped @ 1.. = self.threads.update(thread) {
            self.walked.add_dropped(self.threads.id(thread.inner_tid), dropped, self.weave.is_some());
        }
    }
}
