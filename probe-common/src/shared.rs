use core::{cell::UnsafeCell, ops::Add};
use zerocopy::FromBytes;

/// Plain words in memory that the kernel, the JVM and the loader all map.
///
/// It has one writer at a time. Accesses are volatile because not every LLVM that the build may meet
/// can lower atomic loads and stores to eBPF.
#[derive(Default, FromBytes)]
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

// SAFETY: each word is accessed whole, and every bit pattern is a valid `T`.
unsafe impl<T: FromBytes> Sync for Shared<T> {}

impl<T: Copy + FromBytes> Shared<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the cell is live and aligned, and any value that a writer leaves is valid.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.get()
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the cell is live and aligned, and no reference to its content exists.
        unsafe { self.0.get().write_volatile(value) }
    }
}

impl<T: Copy + FromBytes + Add<Output = T>> Shared<T> {
    #[inline(always)]
    pub fn add(&self, amount: T) {
        self.set(self.get() + amount);
    }
}
