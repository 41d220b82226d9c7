//! Takes each record from the kernel's ring buffer to where it belongs.

use super::{Capture, nodes::Place};
use crate::{
    hotspot::{ThreadDescription, decode, decode_string},
    model::Spot,
};
use probe_common::{
    events::ThreadStarted,
    kernel::{Sample, StackHeader, Text, Thread, form, purpose, tag},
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
                let stack =
                    self.walked.name(self.target, &self.jvm, &frames, header.purpose == purpose::UNLOCK);
                let thread = if header.thread == 0 { 0 } else { self.threads.id(header.thread) };
                self.walked.absorb(&header, thread, &stack, self.weave.as_ref(), (&self.jvm, &self.kernel));
                if header.thread != 0 {
                    self.threads.meet(
                        &self.jvm,
                        self.walked.heap.as_ref()?,
                        header.thread,
                        header.java_thread,
                    );
                }
            }
            tag::THREAD_STARTED => {
                let ThreadStarted { thread, parent, at_ns, stack, .. } = read(record)?;
                self.threads.started(thread, parent, self.walked.by_hash(stack), self.since_start(at_ns));
            }
            tag::THREAD_ENDED => {
                let thread: Thread = read(record)?;
                self.update_thread(&thread);
                self.threads.ended(thread.inner_tid, self.since_start(thread.seen_ns));
                self.moments.forget(thread.inner_tid);
            }
            tag::WAIT => self.add_wait(&read(record)?),
            tag::SAFEPOINT => self.add_safepoint(&read(record)?),
            tag::MOMENT => self.add_moment(&read(record)?),
            tag::SLOW_CALL => self.add_slow_call(&read(record)?, false),
            _ => self.absorb_text(record)?,
        }
        Some(())
    }

    fn absorb_text(&mut self, record: &[u8]) -> Option<()> {
        let (Text { tag, subject, form, length, uncopied_at }, copied) =
            Text::read_from_prefix(record).ok()?;
        let bytes = match uncopied_at {
            0 => copied.get(..length as usize)?.to_vec(),
            address => self.jvm.memory.bytes(address, length as usize)?,
        };
        let is_from_heap = form & (form::LATIN_1 | form::UTF_16) != 0;
        let text =
            || if is_from_heap { decode_string(&bytes, form & form::UTF_16 != 0) } else { decode(&bytes) };
        match tag {
            tag::THREAD_NAME => {
                let (daemon, may_be_stale) =
                    (form & form::DAEMON != 0, is_from_heap && self.jvm.moves_objects_lazily());
                self.threads
                    .describe(subject, ThreadDescription { name: text(), group: None, daemon, may_be_stale });
            }
            tag::GROUP_NAME => self.threads.set_group(subject, text()),
            _ => self.usdt.as_mut()?.name(tag, subject as Key, bytes),
        }
        Some(())
    }

    pub(super) fn since_start(&self, clock_ns: u64) -> u64 {
        clock_ns.saturating_sub(self.started_ns)
    }

    pub(super) fn update_thread(&mut self, thread: &Thread) {
        if let dropped @ 1.. = self.threads.update(thread) {
            self.walked.add_dropped(self.threads.id(thread.inner_tid), dropped, self.weave.is_some());
        }
    }
}
