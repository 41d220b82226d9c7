//! Which thread holds a lock at this moment.

use super::Jvm;
use probe_common::heap::{Awaited, Heap, uncolored};

/// `LockStack::CAPACITY`.
const LOCK_STACK_SLOTS: u64 = 8;

impl Jvm {
    /// The `JavaThread` that holds what is awaited. `None` also for a lock that is shared, or has no notion of an owner.
    pub fn holder(&self, heap: &Heap, awaited: Awaited) -> Option<u64> {
        match awaited {
            Awaited::Monitor(monitor) => {
                let owner = self.pointer(monitor, &["ObjectMonitor::_owner"])?;
                let stack_lock = self.pointer(monitor, &["ObjectMonitor::_stack_locker"]).unwrap_or(owner);
                let object = heap.monitor_object(&self.memory, monitor)?;
                // A thread that locked the object before it had a monitor is known only by its own stacks.
                self.java_threads().find(|&thread| {
                    thread == owner
                        || self.pointer(thread, &["JavaThread::_monitor_owner_id"]) == Some(owner)
                        || self.is_on_stack(thread, stack_lock) == Some(true)
                        || self.has_locked(thread, object) == Some(true)
                })
            }
            Awaited::Blocker(lock) => {
                let class = heap.class_of(&self.memory, lock)?;
                let base = self.memory.pointer(class.wrapping_add(u64::from(heap.primary_supers) + 8))?;
                let field = *self.fields_of(base)?.get("exclusiveOwnerThread")?;
                let thread = heap.reference(&self.memory, lock, field as u32)?;
                self.memory.pointer(thread.wrapping_add(heap.native_thread.into()))
            }
            Awaited::Notification(_) => None,
        }
    }

    fn is_on_stack(&self, thread: u64, address: u64) -> Option<bool> {
        let base = self.pointer(thread, &["JavaThread::_stack_base", "Thread::_stack_base"])?;
        Some(
            base.wrapping_sub(address)
                < self.pointer(thread, &["JavaThread::_stack_size", "Thread::_stack_size"])?,
        )
    }

    /// From JDK 21. The top of a lock stack is an offset from its thread.
    fn has_locked(&self, thread: u64, object: u64) -> Option<bool> {
        let stack = self.structs.offset(&["JavaThread::_lock_stack"])?;
        let top: u32 = self.field(thread.wrapping_add(stack), &["LockStack::_top"])?;
        let base = stack.wrapping_add(self.structs.offset(&["LockStack::_base[0]"])?);
        let count = (u64::from(top).saturating_sub(base) / 8).min(LOCK_STACK_SLOTS);
        Some(self.memory.pointers(thread.wrapping_add(base), count).any(|locked| uncolored(locked) == object))
    }
}
