//! Reads a crate's source, and finds the modules that each module imports.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree, Visibility};

/// The names in a path. A module's own path starts below the crate, so the root's is empty.
pub type Names = Vec<String>;

#[derive(Default)]
pub struct Modules(BTreeMap<Names, Module>);

#[derive(Default)]
struct Module {
    /// What each `use` brings into scope.
    aliases: BTreeMap<String, Names>,
    /// The paths in its code and its private `use` items. To export a name again is no import.
    paths: BTreeSet<Names>,
}

impl Modules {
    /// Reads the crate whose root is `lib.rs` in that folder, without its tests.
    pub fn read(folder: &Path, read: &dyn Fn(&Path) -> io::Result<String>) -> Result<Self> {
        let mut modules = Self::default();
        let mut unread = vec![(Names::new(), vec![folder.join("lib.rs")])];
        while let Some((name, files)) = unread.pop() {
            let source = files.iter().find_map(|file| read(file).ok());
            // A module with no file here has a `#[path]`, and belongs to another crate.
            let Some(source) = source else { continue };
            let file = syn::parse_file(&source).with_context(|| files[0].display().to_string())?;
            for item in &file.items {
                if let Item::Mod(ItemMod { attrs, ident, content: None, .. }) = item
                    && !is_for_tests(attrs)
                {
                    let child = [&name[..], &[ident.to_string()]].concat();
                    let stem = folder.join(PathBuf::from_iter(&child));
                    unread.push((child, vec![stem.with_extension("rs"), stem.join("mod.rs")]));
                }
            }
            modules.0.entry(name).or_default().visit_file(&file);
        }
        Ok(modules)
    }

    /// Lists each pair of a module and another that defines something that it uses.
    pub fn imports(&self) -> impl Iterator<Item = (&Names, Names)> {
        self.0.iter().flat_map(move |(name, module)| {
            let owners = module.paths.iter().filter_map(|path| self.owner(name.clone(), path));
            owners.filter(move |owner| owner != name).map(move |owner| (name, owner))
        })
    }

    /// Returns the module that defines what `path` names in module `at`. None if another crate
    /// does.
    fn owner(&self, mut at: Names, path: &[String]) -> Option<Names> {
        for (index, name) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ => {
                    let alias = self.0[&at].aliases.get(name).filter(|alias| alias[0] != *name);
                    return match alias {
                        Some(alias) => self.owner(at, &[alias, &path[index + 1..]].concat()),
                        None => (index > 0).then_some(at),
                    };
                }
            }
        }
        Some(at)
    }
}

impl Module {
    fn add_use(&mut self, tree: &UseTree, mut path: Names, is_export: bool) {
        let (name, alias) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(&tree.tree, path, is_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(it, path.clone(), is_export));
            }
            UseTree::Glob(_) => return self.paths.extend([path]),
            UseTree::Name(tree) => (&tree.ident, None),
            UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.paths.extend((!is_export).then(|| path.clone()));
        self.aliases.extend(alias.or(path.last().cloned()).map(|alias| (alias, path)));
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(&item.tree, Names::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if !is_for_tests(&item.attrs) {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Names = path.segments.iter().map(|part| part.ident.to_string()).collect();
        // A lone word in lower case is a variable or a function, even if a module has its name.
        if names.len() > 1 || names[0].starts_with(char::is_uppercase) {
            self.paths.insert(names);
        }
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.flat_map(Attribute::parse_args::<syn::Ident>).any(|condition| condition == "test")
}
