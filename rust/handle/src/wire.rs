//! TensorFlow's `ResourceHandleProto`.

use hilt_core::{Result, error};
use prost::Message;

use crate::{DTypeAndShape, ResourceHandle};

#[derive(Message)]
struct HandleProto {
    #[prost(string, tag = "1")]
    device: String,
    #[prost(string, tag = "2")]
    container: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(uint64, tag = "4")]
    hash_code: u64,
    #[prost(string, tag = "5")]
    maybe_type_name: String,
    #[prost(message, repeated, tag = "6")]
    dtypes_and_shapes: Vec<TypeProto>,
}

#[derive(Message)]
struct TypeProto {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<ShapeProto>,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(message, repeated, tag = "2")]
    dims: Vec<DimProto>,
    #[prost(bool, tag = "3")]
    unknown_rank: bool,
}

#[derive(Message)]
struct DimProto {
    #[prost(int64, tag = "1")]
    size: i64,
    /// Never kept, but declared so that invalid UTF-8 is refused as TensorFlow refuses it.
    #[prost(string, tag = "2")]
    name: String,
}

impl ResourceHandle {
    /// The bytes that TensorFlow writes for this handle.
    pub fn to_bytes(&self) -> Vec<u8> {
        let ResourceHandle { device, container, name, hash_code, maybe_type_name, dtypes_and_shapes } =
            self.clone();
        let encode = |DTypeAndShape { dtype, shape }| {
            let unknown_rank = shape.is_none();
            let dims =
                shape.into_iter().flatten().map(|size| DimProto { size, name: String::new() }).collect();
            TypeProto { dtype, shape: Some(ShapeProto { dims, unknown_rank }) }
        };
        let dtypes_and_shapes = dtypes_and_shapes.into_iter().map(encode).collect();
        HandleProto { device, container, name, hash_code, maybe_type_name, dtypes_and_shapes }.encode_to_vec()
    }

    /// Reads what TensorFlow reads. Unknown fields and the names of dimensions are dropped.
    pub fn from_bytes(bytes: &[u8]) -> Result<ResourceHandle> {
        let HandleProto { device, container, name, hash_code, maybe_type_name, dtypes_and_shapes } =
            HandleProto::decode(bytes)
                .map_err(|cause| error!(InvalidArgument, "malformed resource handle: {cause}"))?;
        let decode = |TypeProto { dtype, shape }| {
            let ShapeProto { dims, unknown_rank } = shape.unwrap_or_default();
            DTypeAndShape { dtype, shape: (!unknown_rank).then(|| dims.iter().map(|dim| dim.size).collect()) }
        };
        let dtypes_and_shapes = dtypes_and_shapes.into_iter().map(decode).collect();
        Ok(ResourceHandle { device, container, name, hash_code, maybe_type_name, dtypes_and_shapes })
    }
}
