//! ONNX's maps. One, or a sequence with the same keys, is the one element of a `resource` scalar.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use crate::{DType, Element, Object, Result, Tensor, ensure};

/// One map, or several that have the same keys. Its tensors are dense, and on the host.
#[derive(Clone)]
pub struct Maps {
    keys: Tensor,
    values: Tensor,
}

impl Object for Maps {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

impl Maps {
    /// `keys` are a vector of distinct `int64`s or strings. `values` have one for each, or a row for each map.
    pub fn new(keys: Tensor, values: Tensor) -> Result<Maps> {
        let is_keyed = matches!(keys.dtype(), DType::I64 | DType::String);
        let is_paired = matches!((keys.shape(), values.shape()), ([a], [b] | [_, b]) if a == b);
        ensure!(is_keyed && is_paired, "{keys:?} cannot be the keys of {values:?}");
        keys.check_readable().and(values.check_readable())?;
        Ok(Maps { keys: keys.into_owned()?, values: values.into_owned()? })
    }

    /// The maps that `scalar` holds, if it holds any.
    pub fn within(scalar: &Tensor) -> Option<&Maps> {
        let element = scalar.objects().next().filter(|_| scalar.shape().is_empty())?;
        (&**element as &dyn Any).downcast_ref()
    }

    /// A tensor that holds them.
    pub fn into_scalar(self) -> Result<Tensor> {
        Tensor::from_objects(DType::Resource, &[], vec![Arc::new(self) as Element])
    }

    /// The keys of each map.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// A vector for one map, and a matrix for a sequence of them.
    pub fn values(&self) -> &Tensor {
        &self.values
    }
}
