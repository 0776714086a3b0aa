//! Walks a crate's modules, tests aside, and finds every path that passes through its root.
//!
//! Only such a path can lead from one top-level module to another, so no name needs resolving.

use std::fs;
use std::mem::replace;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Meta, Token};

pub struct Sources {
    /// The top-level modules, in the order of their declarations.
    pub layers: Vec<String>,
    pub references: Vec<Reference>,
}

pub struct Reference {
    pub file: PathBuf,
    pub line: usize,
    /// The top-level module that holds the path.
    pub from: String,
    /// What follows the root in the path: a name, `*`, or `self` for an alias of the root.
    pub to: String,
}

impl Sources {
    pub fn read(src: &Path) -> Result<Self> {
        let mut walker = Walker { folder: src.into(), ..Walker::default() };
        walker.read_file(src.join("lib.rs"))?;
        walker.failure.map_or(Ok(Self { layers: walker.layers, references: walker.references }), Err)
    }
}

#[derive(Default)]
struct Walker {
    file: PathBuf,
    /// The path of the current module, from the root.
    module: Vec<String>,
    /// Where the current module's children have their files.
    folder: PathBuf,
    layers: Vec<String>,
    references: Vec<Reference>,
    /// The first error, which a visitor cannot return.
    failure: Option<Error>,
}

impl Walker {
    fn read_file(&mut self, file: PathBuf) -> Result<()> {
        let text = fs::read_to_string(&file).with_context(|| file.display().to_string())?;
        let syntax = syn::parse_file(&text)
            .map_err(|error| anyhow!("{}:{}: {error}", file.display(), error.span().start().line))?;
        if !syntax.attrs.iter().any(needs_test) {
            let outer = replace(&mut self.file, file);
            self.visit_file(&syntax);
            self.file = outer;
        }
        Ok(())
    }

    fn in_module(&mut self, name: String, walk: impl FnOnce(&mut Self)) {
        if self.module.is_empty() {
            self.layers.push(name.clone());
        }
        self.folder.push(&name);
        self.module.push(name);
        walk(self);
        self.module.pop();
        self.folder.pop();
    }

    fn read_module_file(&mut self) {
        let beside = self.folder.with_extension("rs");
        let file = if beside.exists() { beside } else { self.folder.join("mod.rs") };
        if let Err(error) = self.read_file(file) {
            self.failure.get_or_insert(error);
        }
    }

    fn record(&mut self, to: String, at: &TokenTree) {
        if let Some(from) = self.module.first().cloned() {
            self.references.push(Reference {
                file: self.file.clone(),
                line: at.span().start().line,
                from,
                to,
            });
        }
    }

    /// Follows a path, or the tree of a `use`, that starts `depth` modules below the root.
    fn follow(&mut self, depth: usize, tokens: &[TokenTree]) {
        let [first, rest @ ..] = tokens else { return };
        if let TokenTree::Group(group) = first {
            let branches: Vec<_> = group.stream().into_iter().collect();
            return branches.split(|token| is(token, ",")).for_each(|branch| self.follow(depth, branch));
        }
        let depth = match text(first).as_str() {
            "crate" => 0,
            "super" => depth.saturating_sub(1),
            "self" => depth,
            name if depth == 0 => return self.record(name.into(), first),
            _ => return,
        };
        match rest {
            [a, b, rest @ ..] if is(a, ":") && is(b, ":") => self.follow(depth, rest),
            [next, ..] if depth == 0 && is(next, "as") => self.record("self".into(), first),
            _ => (),
        }
    }

    /// Finds the paths and modules among tokens that need not parse, such as a macro's.
    fn scan(&mut self, tokens: &[TokenTree]) {
        let mut rest = tokens;
        while let [first, after @ ..] = rest {
            rest = after;
            match first {
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ if is(first, "mod") => rest = self.scan_module(after),
                _ if ["crate", "super", "self"].iter().any(|start| is(first, start)) => {
                    self.follow(self.module.len(), &tokens[tokens.len() - after.len() - 1..]);
                    rest = skip_segments(after);
                }
                _ => (),
            }
        }
    }

    /// Enters the module that follows `mod` in a macro, and returns the tokens after it.
    fn scan_module<'a>(&mut self, tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        let named = &tokens[tokens.iter().take_while(|token| is(token, "$")).count()..];
        let [name, body, rest @ ..] = named else { return tokens };
        match body {
            TokenTree::Group(body) => {
                self.in_module(text(name), |this| this.visit_token_stream(&body.stream()))
            }
            _ if is(body, ";") => self.in_module(text(name), Self::read_module_file),
            _ => return tokens,
        }
        rest
    }
}

macro_rules! skip_if_only_for_tests {
    ($($visit:ident: $node:ident),*) => {$(
        fn $visit(&mut self, node: &syn::$node) {
            if !starts_with_cfg_test(node) {
                visit::$visit(self, node);
            }
        }
    )*};
}

impl Visit<'_> for Walker {
    skip_if_only_for_tests!(
        visit_item: Item, visit_impl_item: ImplItem, visit_trait_item: TraitItem, visit_stmt: Stmt,
        visit_field: Field, visit_field_value: FieldValue, visit_variant: Variant, visit_arm: Arm
    );

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.attrs.iter().any(|attribute| attribute.path().is_ident("path")) {
            let (file, line) = (self.file.display(), item.ident.span().start().line);
            self.failure.get_or_insert(anyhow!("{file}:{line}: #[path] hides which layer a file is in"));
        } else if !item.attrs.iter().any(needs_test) {
            self.in_module(item.ident.unraw().to_string(), |this| match item.content {
                Some(_) => visit::visit_item_mod(this, item),
                None => this.read_module_file(),
            });
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.visit_token_stream(&item.tree.to_token_stream());
    }

    fn visit_item_extern_crate(&mut self, item: &syn::ItemExternCrate) {
        if item.ident == "self" {
            self.record("self".into(), &item.ident.clone().into());
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.visit_token_stream(&path.to_token_stream());
    }

    fn visit_token_stream(&mut self, stream: &TokenStream) {
        self.scan(&stream.clone().into_iter().collect::<Vec<_>>());
    }
}

fn text(token: &TokenTree) -> String {
    token.to_string().trim_start_matches("r#").into()
}

fn is(token: &TokenTree, spelling: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == spelling
}

/// Skips the `::name` and `::{...}` that continue a path, but not its generic arguments.
fn skip_segments(mut tokens: &[TokenTree]) -> &[TokenTree] {
    while let [a, b, segment, rest @ ..] = tokens
        && is(a, ":")
        && is(b, ":")
        && !matches!(segment, TokenTree::Punct(_))
    {
        tokens = rest;
    }
    tokens
}

fn starts_with_cfg_test(node: &impl ToTokens) -> bool {
    let leading =
        |input: ParseStream<'_>| Ok((Attribute::parse_outer(input)?, input.parse::<TokenStream>()?));
    leading.parse2(node.to_token_stream()).is_ok_and(|(attributes, _)| attributes.iter().any(needs_test))
}

fn needs_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args().is_ok_and(|condition| implies_test(&condition))
}

fn implies_test(condition: &Meta) -> bool {
    let Meta::List(list) = condition else { return condition.path().is_ident("test") };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    parts.is_ok_and(|parts| {
        list.path.is_ident("all") && parts.iter().any(implies_test)
            || list.path.is_ident("any") && parts.iter().all(implies_test)
    })
}
