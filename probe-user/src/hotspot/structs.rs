//! The tables in which HotSpot describes its own structures, from `runtime/vmStructs.hpp`.

use super::library::Library;
use crate::target::Memory;
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

/// JDK 25 has under a thousand entries in each table.
const MAX_ENTRIES: u64 = 20_000;

struct Field {
    type_name: Option<String>,
    /// An offset, or the address of a static field.
    place: u64,
}

/// Fields are named as in C++: `Method::_constMethod`.
#[derive(Default)]
pub struct Structs {
    fields: FxHashMap<String, Field>,
    statics: FxHashMap<String, u64>,
    sizes: FxHashMap<String, u64>,
    constants: FxHashMap<String, i32>,
}

impl Structs {
    pub fn read(library: &Library, memory: &Memory) -> Result<Self> {
        let exports: FxHashMap<_, _> = library.exports("gHotSpotVM")?.into_iter().collect();
        let value = |name: &str| memory.read::<u64>(*exports.get(&format!("gHotSpotVM{name}"))?);
        let mut structs = Self::default();
        structs.read_tables(memory, value).context("its structure tables are missing")?;
        Ok(structs)
    }

    fn read_tables(&mut self, memory: &Memory, value: impl Fn(&str) -> Option<u64>) -> Option<()> {
        let column = |table: &str, name: &str| value(&format!("{table}Entry{name}Offset"));
        // Each row with the name in its first column; a null name ends the table.
        let rows = |table: &str, first_column: &str| {
            let (start, stride) = (value(&format!("{table}s"))?, value(&format!("{table}EntryArrayStride"))?);
            let name = column(table, first_column)?;
            Some((0..MAX_ENTRIES).map_while(move |index| {
                let row = start.wrapping_add(index.wrapping_mul(stride));
                Some((memory.string_at(row.wrapping_add(name))?, move |column: u64| row.wrapping_add(column)))
            }))
        };

        let [name, type_name, is_static, offset, address] =
            ["FieldName", "TypeString", "IsStatic", "Offset", "Address"].map(|name| column("Struct", name));
        for (owner, cell) in rows("Struct", "TypeName")? {
            let name = format!("{owner}::{}", memory.string_at(cell(name?))?);
            if memory.read::<i32>(cell(is_static?))? != 0 {
                self.statics.insert(name, memory.read(cell(address?))?);
            } else {
                let field = Field {
                    type_name: memory.string_at(cell(type_name?)),
                    place: memory.read(cell(offset?))?,
                };
                self.fields.insert(name, field);
            }
        }
        let size = column("Type", "Size")?;
        for (name, cell) in rows("Type", "TypeName")? {
            self.sizes.insert(name, memory.read(cell(size))?);
        }
        let value = column("IntConstant", "Value")?;
        for (name, cell) in rows("IntConstant", "Name")? {
            self.constants.insert(name, memory.read(cell(value))?);
        }
        (!self.fields.is_empty() && !self.sizes.is_empty()).then_some(())
    }

    /// The offset of the first of these fields that exists.
    pub fn offset(&self, names: &[&str]) -> Option<u64> {
        names.iter().find_map(|&name| Some(self.fields.get(name)?.place))
    }

    pub fn type_of(&self, field: &str) -> Option<&str> {
        Some(self.fields.get(field)?.type_name.as_ref()?.trim_start_matches("volatile "))
    }

    pub fn width(&self, field: &str) -> Option<u64> {
        self.size(self.type_of(field)?)
    }

    pub fn constant(&self, name: &str) -> Option<i32> {
        self.constants.get(name).copied()
    }

    /// For a static whose name is spelt differently in each version.
    pub fn address_containing(&self, part: &str) -> Option<u64> {
        self.statics.iter().find(|(name, _)| name.contains(part)).map(|(_, &address)| address)
    }

    pub fn address(&self, static_field: &str) -> Option<u64> {
        self.statics.get(static_field).copied()
    }

    pub fn size(&self, type_name: &str) -> Option<u64> {
        self.sizes.get(type_name).copied()
    }
}
