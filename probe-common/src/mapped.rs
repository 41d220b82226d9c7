//! The maps that hold the trees, as the helper and the loader see them.

use crate::{
    slots::Slot,
    tree::{Arena, Detail, Node, NodeId},
};

#[derive(Clone, Copy)]
pub struct Trees<'a> {
    pub nodes: &'a [Node],
    pub details: &'a [Detail],
    /// Empty unless the run weaves.
    pub slots: &'a [Slot],
}

impl Arena for Trees<'_> {
    #[inline(always)]
    fn capacity(&self) -> u32 {
        self.nodes.len() as u32
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.index() as usize)
    }

    #[inline(always)]
    fn detail(&self, id: NodeId) -> Option<&Detail> {
        self.details.get(id.index() as usize)
    }
}
