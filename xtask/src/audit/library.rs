//! What the audit needs to know of an ELF shared library.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object::{Architecture, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind, SymbolKind};

use super::calls::{self, Call};

pub struct Library {
    pub is_arm: bool,
    pub stripped_bytes: u64,
    /// Those that `strip` keeps.
    pub sections: Vec<Piece>,
    pub writable_symbols: Vec<Piece>,
    pub functions: Vec<Function>,
}

pub struct Piece {
    pub name: String,
    pub bytes: u64,
}

pub struct Function {
    /// Demangled and without a hash, so the copies of a generic function share it.
    pub name: String,
    pub bytes: u64,
    pub callees: Vec<String>,
}

pub fn is_writable(section: &str) -> bool {
    [".data", ".bss", ".tdata", ".tbss"].contains(&section)
}

fn is_stripped(section: &str) -> bool {
    section.starts_with(".debug") || [".symtab", ".strtab"].contains(&section)
}

/// The same name under both of Rust's manglings: `<a::B>::f::<T>` becomes `a::B::f`.
fn name_of<'data>(symbol: &impl ObjectSymbol<'data>) -> String {
    let mut name = format!("{:#}", rustc_demangle::demangle(symbol.name().unwrap_or("?")));
    while let Some(start) = name.find("::<").filter(|&start| !name[start..].starts_with("::<impl")) {
        let mut depth = 0;
        let closes = |c| {
            depth += i32::from(c == '<') - i32::from(c == '>');
            c == '>' && depth == 0
        };
        let end = name[start..].find(closes).map_or(name.len(), |length| start + length + 1);
        name.replace_range(start..end, "");
    }
    match name.strip_prefix('<') {
        Some(method) if !method.contains(" as ") => method.replacen(">::", "::", 1),
        _ => name,
    }
}

impl Library {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let file = object::File::parse(&*bytes).with_context(|| format!("{} is not ELF", path.display()))?;
        ensure!(file.symbol_table().is_some(), "{} is stripped; the audit needs symbols", path.display());
        let is_arm = match file.architecture() {
            Architecture::X86_64 => false,
            Architecture::Aarch64 => true,
            other => bail!("the audit cannot read {other:?} code"),
        };
        let (removed, sections): (Vec<_>, Vec<_>) = file
            .sections()
            .map(|section| Piece { name: section.name().unwrap_or("?").into(), bytes: section.size() })
            .partition(|section| is_stripped(&section.name));
        let stripped_bytes = bytes.len() as u64 - removed.iter().map(|section| section.bytes).sum::<u64>();

        let names = call_targets(&file);
        let callee = |call| match call {
            Call::To(address) => names.get(&address).cloned().unwrap_or_else(|| format!("{address:#x}")),
            Call::Indirect => "a function pointer".into(),
        };
        let (mut writable_symbols, mut functions) = (Vec::new(), Vec::new());
        for symbol in file.symbols().filter(|symbol| symbol.size() > 0) {
            let Some(index) = symbol.section_index() else { continue };
            let (section, name, bytes) = (file.section_by_index(index)?, name_of(&symbol), symbol.size());
            if is_writable(section.name()?) {
                writable_symbols.push(Piece { name, bytes });
            } else if section.kind() == SectionKind::Text {
                let code =
                    section.data_range(symbol.address(), bytes)?.context("a function leaves its section")?;
                let find = if is_arm { calls::in_arm_code } else { calls::in_x86_code };
                let callees = find(code, symbol.address()).into_iter().map(callee).collect();
                functions.push(Function { name, bytes, callees });
            }
        }
        Ok(Self { is_arm, stripped_bytes, sections, writable_symbols, functions })
    }

    pub fn section_bytes(&self, wanted: impl Fn(&str) -> bool) -> u64 {
        self.sections.iter().filter(|section| wanted(&section.name)).map(|section| section.bytes).sum()
    }
}

/// The function at each address, and the one that the loader puts in each slot of the offset table.
fn call_targets(file: &object::File<'_>) -> HashMap<u64, String> {
    let functions =
        file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    let mut names: HashMap<_, _> = functions.map(|symbol| (symbol.address(), name_of(&symbol))).collect();
    let imports: HashMap<_, _> =
        file.dynamic_symbols().map(|symbol| (symbol.index(), name_of(&symbol))).collect();
    for (slot, relocation) in file.dynamic_relocations().into_iter().flatten() {
        let name = match relocation.target() {
            RelocationTarget::Symbol(index) => imports.get(&index),
            _ => names.get(&relocation.addend().cast_unsigned()),
        };
        names.extend(name.cloned().map(|name| (slot, name)));
    }
    names
}
