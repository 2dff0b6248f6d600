//! Owning references to a session's tensors.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

use hilt_core::{Cancel, DType, Device, Element, Object, Result, Shape, Tensor, ensure, error};
use hilt_handle::{DTypeAndShape, HandleName, ResourceHandle};

use super::State;
use super::table::{Slot, Table};
use crate::lock;
use crate::resource::{Ref, Variable};

/// What a handle says of its tensor. It stays readable after the tensor is gone.
#[derive(Clone, Debug)]
pub struct Description {
    /// The node that produced it.
    pub op: Arc<str>,
    /// Unique across sessions and processes.
    pub id: u128,
    /// Where it is.
    pub device: Device,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape,
    /// Its size in bytes.
    pub nbytes: usize,
    /// It stores a variable rather than a value, and reads that whenever it is used.
    pub reads_variable: bool,
}

impl Description {
    /// The value that what is `stored` for this handle stands for.
    #[inline]
    pub(super) fn value(&self, stored: Tensor) -> Result<Tensor> {
        if self.reads_variable { Ref::<Variable>::owned_by(&stored)?.read() } else { Ok(stored) }
    }

    /// The handle's string form.
    pub fn name(&self) -> HandleName {
        HandleName { op: self.op.to_string(), id: self.id, device: self.device }
    }

    /// The handle as a value that owns nothing.
    pub fn resource(&self) -> ResourceHandle {
        let shape = Some(self.shape.iter().map(|&size| size as i64).collect());
        ResourceHandle {
            dtypes_and_shapes: vec![DTypeAndShape { dtype: self.dtype.code(), shape }],
            ..self.name().to_resource()
        }
    }
}

/// Frees the tensor when the last reference goes.
pub(super) struct Owner {
    about: Description,
    state: Arc<State>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.state.release(self.about.id);
    }
}

impl Object for Owner {
    fn bytes(&self) -> Cow<'_, [u8]> {
        self.about.resource().to_bytes().into()
    }
}

/// A handle as an element of a `string` tensor.
struct HandleString(TensorHandle);

impl Object for HandleString {
    fn bytes(&self) -> Cow<'_, [u8]> {
        self.0.about().name().to_string().into_bytes().into()
    }
}

/// A tensor that stays in a session. Clones share it, and it is freed with the last of them.
#[derive(Clone)]
pub struct TensorHandle(Arc<Owner>);

impl TensorHandle {
    /// What it holds.
    pub fn about(&self) -> &Description {
        &self.0.about
    }

    /// The tensor, where it is.
    pub fn tensor(&self) -> Result<Tensor> {
        self.0.state.read(self)
    }

    /// The tensor, on the host.
    pub fn download(&self, cancel: &Cancel) -> Result<Tensor> {
        self.0.state.devices.download(self.tensor()?, cancel)
    }

    /// A new handle to the same value on `device`.
    pub fn to(&self, device: Device) -> Result<TensorHandle> {
        let (state, about) = (&self.0.state, self.about());
        let device = state.devices.open(device)?;
        let tensor = state.devices.transfer(self.tensor()?, about.device, device)?;
        state.store(tensor, about.op.clone(), device)
    }

    /// Frees the tensor now, for every clone. A second call does nothing.
    pub fn delete(&self) {
        self.0.state.release(self.about().id);
    }

    /// Keeps the tensor until it is deleted or the session ends, even with no handle left.
    pub fn pin(&self) -> Result<()> {
        self.tensor()?;
        let Table { slots, orphaned, .. } = &mut *lock(&self.0.state.table);
        if let Some(slot) = slots.get_mut(&self.about().id).filter(|_| !*orphaned) {
            slot.pin = Some(self.clone());
        }
        Ok(())
    }

    /// The handle that an element of a `resource` or `string` tensor owns, if any.
    pub fn from_element(element: &Element) -> Option<TensorHandle> {
        let element: Arc<dyn Any + Send + Sync> = element.clone();
        let string = element.downcast_ref().map(|HandleString(handle)| handle.clone());
        string.or_else(|| element.downcast().ok().map(TensorHandle))
    }

    /// A scalar of `dtype`, `resource` or `string`, that owns this handle.
    pub(crate) fn to_scalar(&self, dtype: DType) -> Result<Tensor> {
        let element: Element =
            if dtype == DType::String { Arc::new(HandleString(self.clone())) } else { self.0.clone() };
        Tensor::from_objects(dtype, &[], vec![element])
    }

    pub(crate) fn is_of(&self, state: &Arc<State>) -> bool {
        Arc::ptr_eq(&self.0.state, state)
    }

    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl State {
    /// A handle to `tensor` that works once it is [committed](State::commit).
    pub(super) fn issue(
        self: &Arc<Self>,
        tensor: &Tensor,
        op: Arc<str>,
        device: Device,
        reads_variable: bool,
    ) -> Result<TensorHandle> {
        let id = lock(&self.table).next_id()?;
        let about = Description {
            op,
            id,
            device,
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            nbytes: tensor.nbytes(),
            reads_variable,
        };
        Ok(TensorHandle(Arc::new(Owner { about, state: self.clone() })))
    }

    pub(super) fn commit(&self, handle: &TensorHandle, tensor: Tensor) -> Result<()> {
        let slot = Slot { tensor, bytes: handle.about().nbytes, owner: Arc::downgrade(&handle.0), pin: None };
        let mut table = lock(&self.table);
        // Under the lock, so that nothing is added after `close` has emptied the table.
        self.check_open()?;
        table.insert(handle.about().id, slot);
        Ok(())
    }

    pub(crate) fn store(
        self: &Arc<Self>,
        tensor: Tensor,
        op: Arc<str>,
        device: Device,
    ) -> Result<TensorHandle> {
        let tensor = self.devices.to_device(tensor, device)?.into_owned()?;
        let handle = self.issue(&tensor, op, device, false)?;
        self.commit(&handle, tensor).and(Ok(handle))
    }

    /// A handle that reads `variable` whenever it is used, and what to [commit](State::commit) for it.
    pub(super) fn issue_reader(
        self: &Arc<Self>,
        variable: &Ref<Variable>,
        op: Arc<str>,
    ) -> Result<(TensorHandle, Tensor)> {
        Ok((self.issue(&variable.read()?, op, variable.device(), true)?, variable.to_scalar()?))
    }

    pub(crate) fn store_variable(
        self: &Arc<Self>,
        variable: &Ref<Variable>,
        op: Arc<str>,
    ) -> Result<TensorHandle> {
        let (handle, stored) = self.issue_reader(variable, op)?;
        self.commit(&handle, stored).and(Ok(handle))
    }

    fn release(&self, id: u128) {
        thread_local! {
            /// Set while this thread frees a tensor of handles. A chain of them is freed in a loop, not by
            /// recursion.
            static WAITING: RefCell<Option<Vec<Slot>>> = const { RefCell::new(None) };
        }
        let slot = lock(&self.table).remove(id);
        let Some(slot) = slot.filter(|slot| slot.tensor.dtype().is_object()) else { return };
        _ = WAITING.try_with(|waiting| {
            let outermost = waiting.borrow().is_none();
            waiting.borrow_mut().get_or_insert_default().push(slot);
            if outermost {
                std::iter::from_fn(|| waiting.borrow_mut().as_mut()?.pop()).for_each(drop);
                waiting.take();
            }
        });
    }

    #[inline]
    pub(crate) fn read(&self, handle: &TensorHandle) -> Result<Tensor> {
        handle.about().value(self.stored(handle)?)
    }

    /// What is held for `handle`: its tensor, or the variable that it reads.
    pub(super) fn stored(&self, handle: &TensorHandle) -> Result<Tensor> {
        let table = lock(&self.table);
        self.check_open()?;
        let slot = table.slots.get(&handle.about().id).ok_or_else(|| table.absent(&handle.about().name()))?;
        Ok(slot.tensor.clone())
    }

    pub(crate) fn find(&self, name: &HandleName) -> Result<TensorHandle> {
        let table = lock(&self.table);
        self.check_open()?;
        let owner = table
            .slots
            .get(&name.id)
            .and_then(|slot| slot.owner.upgrade())
            .ok_or_else(|| table.absent(name))?;
        drop(table);
        let known = owner.about.name();
        ensure!(known == *name, "expected handle {:?}, but got {:?}", known.to_string(), name.to_string());
        Ok(TensorHandle(owner))
    }

    pub(crate) fn live(&self) -> Vec<Description> {
        let owners: Vec<_> =
            lock(&self.table).slots.values().filter_map(|slot| slot.owner.upgrade()).collect();
        let mut live: Vec<_> = owners.iter().map(|owner| owner.about.clone()).collect();
        live.sort_by_key(|about| about.id as u64);
        live
    }

    /// Lets go of the handles that only a deleter could have freed.
    pub(crate) fn unpin_all(&self) {
        lock(&self.table).orphaned = true;
        let pins: Vec<_> = lock(&self.table).slots.values_mut().filter_map(|slot| slot.pin.take()).collect();
        drop(pins);
    }
}

/// The name in a scalar `resource` or `string` tensor.
pub(super) fn name_in(scalar: &Tensor) -> Result<HandleName> {
    let element = scalar.objects().next().filter(|_| scalar.shape().is_empty());
    let bytes =
        element.ok_or_else(|| error!(InvalidArgument, "expected one handle, but got {scalar:?}"))?.bytes();
    match scalar.dtype() {
        DType::String => String::from_utf8_lossy(&bytes).parse(),
        _ => HandleName::from_resource(&ResourceHandle::from_bytes(&bytes)?),
    }
}
