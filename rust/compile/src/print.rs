//! The IR as text, for tests and for looking at what a pass has done.

use std::fmt;

use hilt_core::Prim;
use hilt_core::prim::Composite;
use hilt_graph::trace::{Def, ValueId, is_small};
use rustc_hash::FxHashMap;

use crate::Ir;

fn label(prim: &Prim) -> String {
    let name = prim.name();
    match prim {
        Prim::Sizes(formula) => format!("{:?} of ", formula.elements),
        Prim::Map(_) => format!("{{{name}}}"),
        Prim::Transpose(axes) | Prim::Squeeze(axes) | Prim::Unsqueeze(axes) | Prim::Reduce { axes, .. } => {
            format!("{name}{axes:?}")
        }
        Prim::Slice { axis, .. } | Prim::Take { axis } | Prim::Gather { axis, .. } => {
            format!("{name}[{axis}]")
        }
        Prim::Concat { axis } | Prim::Append { axis } => format!("{name}[{axis}]"),
        Prim::Composite(Composite::Normalize { centred: true, .. }) => format!("centred {name}"),
        Prim::Composite(Composite::Attention { programs, grouped }) => {
            let programs = programs.iter().flatten().map(|program| label(&Prim::Map(program.clone())));
            format!("{}{name}{}", if *grouped { "grouped " } else { "" }, programs.collect::<String>())
        }
        _ => name,
    }
}

/// A line for each live entry but feeds and constants, numbered in order, as `%0 = matmul(x0, float32[4, 8]): [s0, 8]`.
impl fmt::Display for Ir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = FxHashMap::<ValueId, String>::default();
        let mut lines = 0..;
        for id in self.order() {
            let (entry, fact) = (&self[id], &self[id].fact);
            let ints = fact
                .value
                .as_ref()
                .filter(|_| fact.dtype.is_int() && is_small(fact))
                .and_then(|value| value.to_ints().ok());
            let name = match (&entry.def, ints) {
                (Def::Feed(index), _) => format!("x{index}"),
                (Def::Packed(weights), _) => format!("packed {weights:?}"),
                (_, Some(ints)) if fact.rank() == Some(0) => ints[0].to_string(),
                (_, Some(ints)) => format!("{ints:?}"),
                (Def::Constant, _) => fact.to_string(),
                (def, _) => {
                    let name = format!("%{}", lines.next().unwrap_or(0));
                    let operands: Vec<&str> = entry.operands.iter().map(|operand| &*names[operand]).collect();
                    let what = self.prim(id).map_or_else(|| format!("{def:?}"), label);
                    let dims = fact.dims.as_ref().map_or("[...]".into(), |dims| format!("{dims:?}"));
                    let after =
                        self.notes[id].epilogue_of.map(|index| format!(", epilogue of {}", operands[index]));
                    writeln!(
                        f,
                        "{name} = {what}({}): {dims}{}",
                        operands.join(", "),
                        after.unwrap_or_default()
                    )?;
                    name
                }
            };
            names.insert(id, name);
        }
        Ok(())
    }
}
