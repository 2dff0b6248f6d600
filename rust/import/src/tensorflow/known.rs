//! What the importer knows of a tensor, beyond what the graph does.

use hilt_core::{Dims, Fact, UNKNOWN};
use hilt_graph::{NodeId, TensorId};

#[derive(Clone, Default)]
pub enum Kind {
    #[default]
    Plain,
    /// Its last axis has the real and the imaginary parts.
    Complex,
    /// The handle of a variable that holds this.
    Variable(Fact),
    /// The value of a TensorFlow 1 variable, which also stands for the variable.
    Reference(Reference),
    /// The handle of a queue of these.
    Queue(Vec<Fact>),
    List(Items),
}

#[derive(Clone)]
pub struct Reference {
    pub handle: TensorId,
    pub holds: Fact,
    /// What must have run before it is used.
    pub after: Vec<NodeId>,
}

/// The items of a list.
#[derive(Clone, Default, PartialEq)]
pub struct Items {
    /// What each is checked against.
    pub declared: Option<Dims>,
    /// What holds for all that have been put in, if any has.
    pub held: Option<Option<Dims>>,
}

/// What holds for a tensor of either shape.
pub fn either(a: &Option<Dims>, b: &Option<Dims>) -> Option<Dims> {
    let [a, b] = [a, b].map(|dims| Fact::new(hilt_core::DType::Bool, dims.clone()));
    a.either(&b).dims
}

/// What holds for a tensor of both shapes. Where they differ, `a` wins.
pub fn both(a: &Option<Dims>, b: &Option<Dims>) -> Option<Dims> {
    match (a, b) {
        (Some(a), Some(b)) if a.len() == b.len() => {
            Some(a.iter().zip(b).map(|(&a, &b)| if a == UNKNOWN { b } else { a }).collect())
        }
        _ => a.clone().or(b.clone()),
    }
}

impl Items {
    pub fn dims(&self) -> Option<Dims> {
        both(&self.declared, &self.held.clone().flatten())
    }

    /// With an item of this shape too.
    pub fn with(&self, item: &Option<Dims>) -> Items {
        let held = self.held.as_ref().map_or(item.clone(), |held| either(held, item));
        Items { held: Some(held), ..self.clone() }
    }
}

impl Kind {
    /// What holds for a tensor that is either this or `other`.
    pub fn either(&self, other: &Kind) -> Kind {
        match (self, other) {
            (Kind::Complex, Kind::Complex) => Kind::Complex,
            (Kind::Variable(a), Kind::Variable(b)) if a.dtype == b.dtype => Kind::Variable(a.either(b)),
            (Kind::Queue(a), Kind::Queue(b)) if a.len() == b.len() => {
                Kind::Queue(a.iter().zip(b).map(|(a, b)| a.either(b)).collect())
            }
            (Kind::List(a), Kind::List(b)) => {
                let common = Items { declared: either(&a.declared, &b.declared), held: a.held.clone() };
                Kind::List(b.held.as_ref().map_or(common.clone(), |held| common.with(held)))
            }
            _ => Kind::Plain,
        }
    }

    /// Whether it says as much as `wider`, which [`Kind::either`] made of it.
    pub fn is(&self, wider: &Kind) -> bool {
        match (self, wider) {
            (Kind::Variable(a), Kind::Variable(b)) => a.dims == b.dims,
            (Kind::Queue(a), Kind::Queue(b)) => a.iter().zip(b).all(|(a, b)| a.dims == b.dims),
            (Kind::List(a), Kind::List(b)) => a == b,
            _ => std::mem::discriminant(self) == std::mem::discriminant(wider),
        }
    }
}

/// One of the file's tensors, in the graph.
#[derive(Clone)]
pub struct Known {
    pub id: TensorId,
    /// The first tensor that has this value, if it has only been passed on since.
    pub origin: TensorId,
    pub kind: Kind,
}

impl Known {
    pub fn new(id: TensorId, kind: Kind) -> Known {
        Known { id, origin: id, kind }
    }
}

/// What one of the file's nodes has become.
#[derive(Clone, Default)]
pub struct Made {
    pub outputs: Vec<Known>,
    /// The node that has its name.
    pub node: Option<NodeId>,
    /// What a control input that names it waits for.
    pub effects: Vec<NodeId>,
}
