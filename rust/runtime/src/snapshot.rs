//! A stream's state at one moment, and its stored form.
//!
//! The form is the eight bytes `HILTSNAP`, then the protocol buffer [`Stored`]. Numbers are little-endian.

use std::sync::{Arc, Weak};

use hilt_core::{Cancel, DType, Element, Result, Shape, Tensor, ensure, error};
use prost::Message;

use crate::state::State;

const MAGIC: &[u8] = b"HILTSNAP";
const VERSION: u32 = 1;

#[derive(Message)]
struct Stored {
    #[prost(message, repeated, tag = "1")]
    values: Vec<StoredValue>,
    /// Written last, so that a form that is cut short has none.
    #[prost(uint32, tag = "2")]
    version: u32,
}

#[derive(Message)]
struct StoredValue {
    #[prost(string, tag = "1")]
    name: String,
    /// TensorFlow's `DataType` number.
    #[prost(int32, tag = "2")]
    dtype: i32,
    #[prost(uint64, repeated, tag = "3")]
    shape: Vec<u64>,
    /// The elements in row-major order: one entry for each string, or one for all numbers.
    #[prost(bytes = "vec", repeated, tag = "4")]
    data: Vec<Vec<u8>>,
}

/// The values of a stream's states, by name. It never changes.
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) values: Vec<(Arc<str>, Tensor)>,
    pub(crate) origin: Weak<State>,
}

impl Snapshot {
    /// Each state's name and value.
    pub fn values(&self) -> &[(Arc<str>, Tensor)] {
        &self.values
    }

    /// The stored form, which carries the values.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let store = |(name, tensor): &(Arc<str>, Tensor)| {
            ensure!(
                tensor.dtype() != DType::Resource,
                InvalidType,
                "state {name:?} is a resource, which means nothing outside its session"
            );
            let traffic =
                self.origin.upgrade().map(|state| state.devices.traffic.clone()).unwrap_or_default();
            let tensor = tensor.clone().to_host(&traffic.to_host, &Cancel::default())?;
            let tensor = hilt_cpu::Cpu::plain().dense(tensor)?;
            let strings = || tensor.objects().map(|string| string.bytes().into_owned()).collect();
            let data = tensor.as_bytes().map_or_else(strings, |bytes| vec![bytes.to_vec()]);
            let shape = tensor.shape().iter().map(|&size| size as u64).collect();
            Ok(StoredValue { name: name.to_string(), dtype: tensor.dtype().code(), shape, data })
        };
        let stored =
            Stored { values: self.values.iter().map(store).collect::<Result<_>>()?, version: VERSION };
        Ok([MAGIC, &stored.encode_to_vec()].concat())
    }

    /// Reads the stored form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Snapshot> {
        let damaged = |cause: &dyn std::fmt::Display| error!(InvalidArgument, "damaged snapshot: {cause}");
        let body = bytes.strip_prefix(MAGIC).ok_or_else(|| damaged(&"it does not start as one"))?;
        let Stored { values, version } = Stored::decode(body).map_err(|cause| damaged(&cause))?;
        ensure!(version != 0, "damaged snapshot: it is cut short");
        ensure!(version == VERSION, Unimplemented, "this snapshot is of format {version}, from a later Hilt");
        let load = |StoredValue { name, dtype, shape, data }| {
            let shape: Shape =
                shape.into_iter().map(|size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
            let tensor = match (DType::from_code(dtype), &data[..]) {
                (Some(DType::String), _) => Tensor::from_objects(
                    DType::String,
                    &shape,
                    data.into_iter().map(|string| Arc::new(string) as Element).collect(),
                ),
                (Some(dtype), [bytes]) => Tensor::from_bytes(dtype, &shape, bytes),
                _ => Err(error!(InvalidArgument, "state {name:?} has no value of a known dtype")),
            };
            Ok((name.into(), tensor.map_err(|cause| damaged(&cause))?))
        };
        Ok(Snapshot { values: values.into_iter().map(load).collect::<Result<_>>()?, origin: Weak::new() })
    }
}
