//! How alike each row is to each support vector.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, Tensor, error};
use hilt_graph::Val;

use super::super::linear::products;
use super::super::{Site, floats, having, matrix, vector};

/// A product gives an exponent as the difference of terms up to about this size, and so loses as many last
/// places.
const LARGEST_TERM: f64 = 16.0;

#[derive(Clone, Copy)]
enum Kind {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

/// A radial kernel's exponent as `x · weights + offsets - gamma * |x|²`, with `x` measured from `centre`.
struct Expanded {
    centre: Tensor,
    weights: Tensor,
    offsets: Tensor,
}

impl Expanded {
    /// `None` if the `vectors` are so far apart that the terms would cancel badly.
    fn new(vectors: &Tensor, gamma: f64) -> Result<Option<Expanded>> {
        let (all, count, width) = (vectors.as_slice::<f32>()?, vectors.shape()[0], vectors.shape()[1]);
        let sum = |feature: usize| all[feature..].iter().step_by(width).map(|&x| f64::from(x)).sum::<f64>();
        let centre = Vec::from_iter((0..width).map(|feature| (sum(feature) / count as f64) as f32));
        let moved =
            Vec::from_iter(all.iter().zip(centre.iter().cycle()).map(|(x, centre)| f64::from(x - centre)));
        let terms =
            Vec::from_iter(moved.chunks(width).map(|row| gamma * row.iter().map(|x| x * x).sum::<f64>()));
        if !(gamma > 0.0 && terms.iter().all(|&term| term <= LARGEST_TERM)) {
            return Ok(None);
        }
        let times = |values: &[f64], factor: f64| Vec::from_iter(values.iter().map(|x| (x * factor) as f32));
        let weights = Tensor::from_slice(vectors.shape(), &times(&moved, 2.0 * gamma))?;
        Ok(Some(Expanded { centre: vector(&centre)?, weights, offsets: vector(&times(&terms, -1.0))? }))
    }

    fn exponents<'a>(&self, x: Val<'a>, gamma: f64) -> Val<'a> {
        let x = x - x.trace.constant(self.centre.clone());
        let own = (x * x).reduce_keeping(Reduction::Sum, &[1]) * -gamma;
        let others = products(x, &self.weights) + x.trace.constant(self.offsets.clone());
        // The product of an infinite row may be NaN.
        own.equal(f64::NEG_INFINITY).select(own, others + own)
    }
}

pub struct Kernel {
    kind: Kind,
    gamma: f64,
    offset: f64,
    degree: f64,
    vectors: Tensor,
    expanded: Option<Expanded>,
}

impl Kernel {
    /// That of a model with `count` support vectors, unless it has none.
    pub fn of(site: &mut Site, count: usize) -> Result<Option<Kernel>> {
        use Kind::*;
        let kinds = [("LINEAR", Linear), ("POLY", Polynomial), ("RBF", Radial), ("SIGMOID", Sigmoid)];
        let (kind, vectors) = (site.choice("kernel_type", &kinds)?, floats(site, "support_vectors")?);
        let (gamma, offset, degree) = match site.attrs.or::<Vec<f64>>("kernel_params", Vec::new())?[..] {
            [] => (0.0, 0.0, 0.0),
            [gamma, offset, degree] => (gamma, offset, degree),
            _ => return Err(error!(InvalidArgument, "kernel_params must be gamma, coef0 and degree")),
        };
        if count == 0 {
            return Ok(None);
        }
        let vectors = matrix(&vectors, count, "support_vectors")?;
        let expanded = if matches!(kind, Radial) { Expanded::new(&vectors, gamma)? } else { None };
        Ok(Some(Kernel { kind, gamma, offset, degree, vectors, expanded }))
    }

    /// A row for each row of `x`, and a column for each vector.
    pub fn apply<'a>(&self, x: Val<'a>) -> Val<'a> {
        let x = having(x, self.vectors.shape()[1]);
        let scaled = || products(x, &self.vectors) * self.gamma + self.offset;
        match (self.kind, &self.expanded) {
            (Kind::Linear, _) => products(x, &self.vectors),
            (Kind::Polynomial, _) => scaled().pow(x.trace.number(self.degree, DType::F32)),
            (Kind::Sigmoid, _) => scaled().tanh(),
            (Kind::Radial, Some(expanded)) => expanded.exponents(x, self.gamma).exp(),
            (Kind::Radial, None) => {
                let gaps = x.unsqueeze(&[1]) - x.trace.constant(self.vectors.clone());
                ((gaps * gaps).reduce(Reduction::Sum, &[2]) * -self.gamma).exp()
            }
        }
    }
}
