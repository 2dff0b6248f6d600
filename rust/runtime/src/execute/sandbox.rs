//! State that a run of the debugger keeps to itself, so that there is nothing to take back.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::resource::{Ref, Variable};
use crate::state::Draws;

#[derive(Default)]
pub(crate) struct Sandbox {
    /// Each variable that has been written, with its stand-in.
    variables: RefCell<FxHashMap<usize, [Ref<Variable>; 2]>>,
    /// Without these, draws are the session's.
    pub draws: Option<Arc<Draws>>,
}

impl Sandbox {
    pub fn new(draws: &Draws) -> Sandbox {
        Sandbox { draws: Some(Arc::new(draws.copy())), ..Sandbox::default() }
    }

    /// A sandbox whose variables start as this one's are, and that shares its draws.
    pub fn nested(&self) -> Sandbox {
        let copy = |(&key, [original, stand_in]): (&usize, &[Ref<Variable>; 2])| {
            (key, [original.clone(), stand_in.stand_in()])
        };
        Sandbox {
            variables: RefCell::new(self.variables.borrow().iter().map(copy).collect()),
            draws: self.draws.clone(),
        }
    }

    /// The same, with its variables as the session's are.
    pub fn pristine(&self) -> Sandbox {
        Sandbox { draws: self.draws.clone(), ..Sandbox::default() }
    }

    /// What stands for `variable`: itself, until an op `writes` it.
    pub fn variable(&self, variable: Ref<Variable>, writes: bool) -> Ref<Variable> {
        let mut variables = self.variables.borrow_mut();
        if writes {
            variables.entry(variable.address()).or_insert_with(|| [variable.clone(), variable.stand_in()]);
        }
        variables.get(&variable.address()).map_or(variable, |[_, stand_in]| stand_in.clone())
    }
}
