//! Generates the class that woven code calls. Its methods are the fast path, which the JIT inlines:
//!
//! ```text
//! static long enter(int key) {
//!     Slot slot = window[currentThread().tid % SLOTS];
//!     Node parent = slot.current, node = parent.children[key % BUCKETS];
//!     boolean isOwner = slot.owner == currentThread().tid;
//!     if (!(isOwner & node.key == key) && !(isOwner & (node = node.next).key == key)) return search(key);
//!     node.calls++;
//!     slot.current = node;
//!     return token(slot, parent);
//! }
//! static void exit(long token) { token.slot.current = token.parent; }
//! ```
//!
//! It is in `java.lang`, which every loader and module can see, and it calls only native methods, so any
//! other class may be woven.

use crate::hotspot::Internals;
use probe_common::{
    protocol::{
        Layout,
        probe::{BEGAN, ENDED, MISS, RECEIVED, THROWN, WINDOW},
    },
    slots::{SLOTS, Slot},
    tree::{BUCKETS, Header, Node, NodeId},
};
use ristretto_classfile::{
    BaseType, ClassAccessFlags, ClassFile, ConstantPool, Field, FieldAccessFlags, FieldType, JAVA_5, Method,
    MethodAccessFlags, Result,
    attributes::{Annotation, Attribute, Instruction, Instruction::*},
};
use std::{hash::BuildHasher, mem::offset_of};

pub const ENTER: (&str, &str) = ("enter", "(I)J");
pub const EXIT: (&str, &str) = ("exit", "(J)V");
/// Enter and exit in one, for a method that calls nothing.
pub const COUNT: (&str, &str) = ("count", "(I)V");
/// Exit from a constructor's call of `super(...)`, which then no longer counts as open.
pub const DELEGATED: (&str, &str) = ("delegated", "(JI)V");
/// These follow the whole chain of a bucket, for `enter` and for `count`; kept out of line.
const SEARCH: (&str, &str) = ("search", "(I)J");
const SEARCH_LEAF: (&str, &str) = ("searchLeaf", "(I)V");

/// Every probe class has a name that starts so.
pub const PREFIX: &str = "java.lang.JvmProbe$";

// The locals of the methods that take a key first.
const KEY: u8 = 0;
const THREAD_ID: u8 = 3;
/// The slot's offset from the first window.
const SLOT: u8 = 5;
const PARENT: u8 = 7;
const NODE: u8 = 9;
/// Zero if the slot is this thread's.
const STRANGER: u8 = 11;
const LOCALS: u16 = 13;

/// Stands for the index of the instruction that follows the method's main part.
const OTHERWISE: u16 = u16::MAX;

pub struct ProbeClass {
    /// Dotted.
    pub name: String,
    pub bytes: Vec<u8>,
}

/// The name is a hash of the content, so a JVM can hold the classes of several versions of jvmprobe.
pub fn generate(layout: Layout, internals: &Internals) -> Result<ProbeClass> {
    let hash = rustc_hash::FxBuildHasher.hash_one(Generator::new(PREFIX, layout, internals)?.class()?);
    let name = format!("{PREFIX}{:08x}", hash as u32);
    Ok(ProbeClass { bytes: Generator::new(&name, layout, internals)?.class()?, name })
}

type Snippet = Vec<Instruction>;

#[derive(Clone, Copy)]
enum Width {
    Int,
    Long,
}

struct Generator<'a> {
    pool: ConstantPool<'static>,
    methods: Vec<Method>,
    layout: Layout,
    internals: &'a Internals,
    this: u16,
    unsafe_class: u16,
    unsafe_field: u16,
    thread_id_offset: u16,
    window: u16,
    current_thread: u16,
}

impl<'a> Generator<'a> {
    fn new(name: &str, layout: Layout, internals: &'a Internals) -> Result<Self> {
        let mut pool = ConstantPool::new();
        let this = pool.add_class(name.replace('.', "/"))?;
        let thread = pool.add_class("java/lang/Thread")?;
        Ok(Self {
            unsafe_class: pool.add_class(internals.unsafe_class)?,
            unsafe_field: pool.add_field_ref(this, "UNSAFE", &format!("L{};", internals.unsafe_class))?,
            thread_id_offset: pool.add_field_ref(this, "THREAD_ID", "J")?,
            window: pool.add_field_ref(this, WINDOW, "I")?,
            current_thread: pool.add_method_ref(thread, "currentThread", "()Ljava/lang/Thread;")?,
            methods: Vec::new(),
            pool,
            layout,
            internals,
            this,
        })
    }

    fn class(mut self) -> Result<Vec<u8>> {
        self.initializer()?;
        self.enter()?;
        self.search()?;
        self.exit()?;
        for signature in [MISS, THROWN, BEGAN, ENDED, RECEIVED] {
            let access =
                if signature == MISS { MethodAccessFlags::PRIVATE } else { MethodAccessFlags::PUBLIC };
            self.declare(signature, access | MethodAccessFlags::NATIVE, None, Vec::new())?;
        }

        let (variable, constant) = (FieldAccessFlags::empty(), FieldAccessFlags::FINAL);
        let unsafe_descriptor = format!("L{};", self.internals.unsafe_class);
        let mut fields = Vec::new();
        for (name, descriptor, flags) in
            [("UNSAFE", &*unsafe_descriptor, constant), ("THREAD_ID", "J", constant), (WINDOW, "I", variable)]
        {
            fields.push(Field {
                access_flags: flags | FieldAccessFlags::PRIVATE | FieldAccessFlags::STATIC,
                name_index: self.pool.add_utf8(name)?,
                descriptor_index: self.pool.add_utf8(descriptor)?,
                // Not written to the class file.
                field_type: FieldType::Base(BaseType::Int),
                attributes: Vec::new(),
            });
        }
        let class = ClassFile {
            // Old enough to need no stack map frames.
            version: JAVA_5,
            access_flags: ClassAccessFlags::PUBLIC | ClassAccessFlags::FINAL | ClassAccessFlags::SUPER,
            this_class: self.this,
            super_class: self.pool.add_class("java/lang/Object")?,
            constant_pool: self.pool,
            fields,
            methods: self.methods,
            ..ClassFile::default()
        };
        let mut bytes = Vec::new();
        class.to_bytes(&mut bytes)?;
        Ok(bytes)
    }

    fn initializer(&mut self) -> Result<()> {
        let get_unsafe = format!("()L{};", self.internals.unsafe_class);
        let class = self.pool.add_class("java/lang/Class")?;
        let get_field = ("getDeclaredField", "(Ljava/lang/String;)Ljava/lang/reflect/Field;");
        let code = vec![
            Invokestatic(self.pool.add_method_ref(self.unsafe_class, "getUnsafe", &get_unsafe)?),
            Dup,
            Putstatic(self.unsafe_field),
            Ldc_w(self.pool.add_class("java/lang/Thread")?),
            Ldc_w(self.pool.add_string("tid")?),
            Invokevirtual(self.pool.add_method_ref(class, get_field.0, get_field.1)?),
            self.call_unsafe("objectFieldOffset", "(Ljava/lang/reflect/Field;)J")?,
            Putstatic(self.thread_id_offset),
            Return,
        ];
        self.declare(("<clinit>", "()V"), MethodAccessFlags::empty(), None, code)
    }

    fn enter(&mut self) -> Result<()> {
        // One branch for both tests keeps the inlined code small.
        let test = [
            self.read_node(NODE, offset_of!(Node, key), Width::Int)?,
            vec![Iload(KEY), Ixor, I2l, Lload(STRANGER), Lor, Lconst_0, Lcmp],
        ]
        .concat();
        // In a real program, one call in fifteen is second in its bucket, and one in two hundred is further back.
        let second = [self.next_in_bucket()?, test.clone(), vec![Ifne(OTHERWISE)]].concat();
        let mut find = [self.find_first_child()?, test].concat();
        find.push(Ifeq((find.len() + 1 + second.len()) as u16));
        find.extend(second);

        let search = vec![Iload(KEY), self.call(SEARCH)?];
        let code =
            otherwise([find.clone(), self.descend()?].concat(), [search.clone(), vec![Lreturn]].concat());
        self.inlined(ENTER, code)?;
        let counted = [find, self.add_calls(Ladd)?, vec![Return]].concat();
        let code = otherwise(counted, vec![Iload(KEY), self.call(SEARCH_LEAF)?, Return]);
        self.inlined(COUNT, code)?;
        let code = [search, vec![self.call(EXIT)?, Return]].concat();
        self.out_of_line(SEARCH_LEAF, code)
    }

    fn search(&mut self) -> Result<()> {
        // Between runs the header reads as zero, and calls need not reach the helper.
        let mut code = vec![self.long(NodeId::HEADER.0.into())?, Lstore(NODE)];
        code.extend(self.read_node(NODE, offset_of!(Header, live), Width::Int)?);
        code.extend([Ifne(code.len() as u16 + 3), Lconst_0, Lreturn]);
        code.extend(self.find_first_child()?);
        code.extend([Lload(STRANGER), Lconst_0, Lcmp, Ifne(OTHERWISE)]);

        let top = code.len() as u16;
        code.extend([Lload(NODE), Lconst_0, Lcmp, Ifeq(OTHERWISE)]);
        code.extend(self.read_node(NODE, offset_of!(Node, key), Width::Int)?);
        let descend = self.descend()?;
        code.extend([Iload(KEY), If_icmpne((code.len() + 2 + descend.len()) as u16)]);
        code.extend(descend);
        code.extend(self.next_in_bucket()?);
        code.push(Goto(top));

        let miss =
            vec![Invokestatic(self.current_thread), Lload(THREAD_ID), Iload(KEY), self.call(MISS)?, Lreturn];
        self.out_of_line(SEARCH, otherwise(code, miss))
    }

    fn exit(&mut self) -> Result<()> {
        let find_slot = vec![Lload(0), Bipush(32), Lushr, Lstore(SLOT)];
        let code = [find_slot.clone(), self.set_current(vec![Lload(0), L2i])?, vec![Return]].concat();
        self.inlined(EXIT, code)?;

        // The test of the key protects a later run from a constructor that began in an earlier one.
        let close = [
            find_slot,
            self.read_slot(offset_of!(Slot, current), Width::Int)?,
            vec![I2l, Lstore(NODE)],
            self.read_node(NODE, offset_of!(Node, key), Width::Int)?,
            vec![Iload(2), If_icmpne(OTHERWISE)],
            self.add_calls(Lsub)?,
        ];
        let code = otherwise(close.concat(), vec![Lload(0), self.call(EXIT)?, Return]);
        self.inlined(DELEGATED, code)
    }

    /// Sets `THREAD_ID`, `SLOT`, `PARENT`, `NODE` and `STRANGER`.
    fn find_first_child(&mut self) -> Result<Snippet> {
        let slot_shift = size_of::<Slot>().ilog2() as i8;
        let bucket =
            vec![Iload(KEY), Ldc_w(self.pool.add_integer(i32::MAX)?), Iand, Bipush(BUCKETS as i8), Irem];
        let child = [vec![Lload(PARENT)], bucket, vec![Iconst_4, Imul, I2l, Ladd]].concat();
        Ok([
            vec![
                Getstatic(self.unsafe_field),
                Invokestatic(self.current_thread),
                Getstatic(self.thread_id_offset),
            ],
            vec![self.call_unsafe("getLong", "(Ljava/lang/Object;J)J")?, Dup2, Lstore(THREAD_ID)],
            vec![self.long((SLOTS - 1).into())?, Land, Bipush(slot_shift), Lshl],
            vec![Getstatic(self.window), I2l, Ladd, Lstore(SLOT)],
            self.read_slot(offset_of!(Slot, current), Width::Int)?,
            vec![I2l, Lstore(PARENT)],
            self.read(child, self.layout.nodes + offset_of!(Node, children) as u64, Width::Int)?,
            vec![I2l, Lstore(NODE)],
            self.read_slot(offset_of!(Slot, owner), Width::Long)?,
            vec![Lload(THREAD_ID), Lxor, Lstore(STRANGER)],
        ]
        .concat())
    }

    fn next_in_bucket(&mut self) -> Result<Snippet> {
        Ok([self.read_node(NODE, offset_of!(Node, next), Width::Int)?, vec![I2l, Lstore(NODE)]].concat())
    }

    /// Counts the call, moves the thread to `NODE`, and returns the token.
    fn descend(&mut self) -> Result<Snippet> {
        let token = vec![Lload(SLOT), Bipush(32), Lshl, Lload(PARENT), Lor, Lreturn];
        Ok([self.add_calls(Ladd)?, self.set_current(vec![Lload(NODE), L2i])?, token].concat())
    }

    fn add_calls(&mut self, operation: Instruction) -> Result<Snippet> {
        let sum =
            [self.read_node(NODE, offset_of!(Node, calls), Width::Long)?, vec![Lconst_1, operation]].concat();
        let address = self.address(vec![Lload(NODE)], self.layout.nodes + offset_of!(Node, calls) as u64)?;
        Ok([address, sum, vec![self.call_unsafe("putLong", "(Ljava/lang/Object;JJ)V")?]].concat())
    }

    fn set_current(&mut self, node: Snippet) -> Result<Snippet> {
        let address =
            self.address(vec![Lload(SLOT)], self.layout.windows + offset_of!(Slot, current) as u64)?;
        Ok([address, node, vec![self.call_unsafe("putInt", "(Ljava/lang/Object;JI)V")?]].concat())
    }

    fn read_node(&mut self, local: u8, field: usize, width: Width) -> Result<Snippet> {
        self.read(vec![Lload(local)], self.layout.nodes + field as u64, width)
    }

    fn read_slot(&mut self, field: usize, width: Width) -> Result<Snippet> {
        self.read(vec![Lload(SLOT)], self.layout.windows + field as u64, width)
    }

    fn read(&mut self, offset: Snippet, base: u64, width: Width) -> Result<Snippet> {
        let get = match width {
            Width::Int => self.call_unsafe("getInt", "(Ljava/lang/Object;J)I")?,
            Width::Long => self.call_unsafe("getLong", "(Ljava/lang/Object;J)J")?,
        };
        Ok([self.address(offset, base)?, vec![get]].concat())
    }

    /// The first arguments of an access. The forms of `Unsafe` without an object are not native.
    fn address(&mut self, offset: Snippet, base: u64) -> Result<Snippet> {
        Ok([vec![Getstatic(self.unsafe_field), Aconst_null], offset, vec![self.long(base)?, Ladd]].concat())
    }

    fn long(&mut self, value: u64) -> Result<Instruction> {
        Ok(Ldc2_w(self.pool.add_long(value as i64)?))
    }

    fn call(&mut self, (name, descriptor): (&str, &str)) -> Result<Instruction> {
        Ok(Invokestatic(self.pool.add_method_ref(self.this, name, descriptor)?))
    }

    fn call_unsafe(&mut self, name: &str, descriptor: &str) -> Result<Instruction> {
        Ok(Invokevirtual(self.pool.add_method_ref(self.unsafe_class, name, descriptor)?))
    }

    fn inlined(&mut self, signature: (&str, &str), code: Snippet) -> Result<()> {
        self.declare(signature, MethodAccessFlags::PUBLIC, Some(self.internals.force_inline), code)
    }

    fn out_of_line(&mut self, signature: (&str, &str), code: Snippet) -> Result<()> {
        self.declare(signature, MethodAccessFlags::PRIVATE, Some(self.internals.dont_inline), code)
    }

    fn declare(
        &mut self,
        (name, descriptor): (&str, &str),
        access: MethodAccessFlags,
        inlining: Option<&str>,
        code: Snippet,
    ) -> Result<()> {
        let annotations = (inlining.into_iter().chain(self.internals.hidden))
            .map(|name| Ok(Annotation { type_index: self.pool.add_utf8(name)?, elements: Vec::new() }))
            .collect::<Result<_>>()?;
        let name_index = self.pool.add_utf8("RuntimeVisibleAnnotations")?;
        let mut attributes = vec![Attribute::RuntimeVisibleAnnotations { name_index, annotations }];
        if !code.is_empty() {
            attributes.push(Attribute::Code {
                name_index: self.pool.add_utf8("Code")?,
                max_stack: 12,
                max_locals: LOCALS,
                code,
                exception_table: Vec::new(),
                attributes: Vec::new(),
            });
        }
        self.methods.push(Method {
            access_flags: access | MethodAccessFlags::STATIC,
            name_index: self.pool.add_utf8(name)?,
            descriptor_index: self.pool.add_utf8(descriptor)?,
            attributes,
        });
        Ok(())
    }
}

/// Appends `fallback`, and points each jump to [`OTHERWISE`] at it.
fn otherwise(mut main: Snippet, fallback: Snippet) -> Snippet {
    let start = main.len() as u16;
    for instruction in &mut main {
        if let Ifne(target @ OTHERWISE) | Ifeq(target @ OTHERWISE) | If_icmpne(target @ OTHERWISE) =
            instruction
        {
            *target = start;
        }
    }
    [main, fallback].concat()
}
