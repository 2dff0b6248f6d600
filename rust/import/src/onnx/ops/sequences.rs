//! Sequences and optionals. Both are [`List`]s; an optional has one item or none.

use hilt_core::{Cancel, DType, Dim, Fact, List, Prim, Result, Tensor, UNKNOWN, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::library::axis;
use hilt_graph::{Rule, Val};

use super::Site;

/// What a `resource` scalar stands for.
#[derive(Clone)]
pub enum Holder {
    /// Tensors like this.
    Sequence(Fact),
    /// One like this, which may be a holder itself.
    Optional(Fact, Option<Box<Holder>>),
    /// A map from keys of one dtype to values of another.
    Map(DType, DType),
}

impl Holder {
    /// This, with nothing known of its tensors but their dtype.
    pub fn loosened(&self) -> Holder {
        match self {
            Holder::Sequence(item) => Holder::Sequence(Fact::new(item.dtype, None)),
            Holder::Optional(item, inner) => Holder::Optional(
                Fact::new(item.dtype, None),
                inner.as_ref().map(|inner| Box::new(inner.loosened())),
            ),
            Holder::Map(..) => self.clone(),
        }
    }
}

fn making<'a>(
    operands: &[Val<'a>],
    function: impl Fn(&Hosted) -> Result<List> + Send + Sync + 'static,
) -> Val<'a> {
    Val::hosted(operands, Fact::shaped(DType::Resource, &[]), move |call| function(call)?.into_scalar())
}

/// The position that operand `index` gives, in a list of `count`; by default the last that is allowed.
fn position(call: &Hosted, index: usize, count: usize, allowed: usize) -> Result<usize> {
    let given = call.operands.get(index).map(|given| (call.read)(given)?.to_ints()).transpose()?;
    let given = given.unwrap_or(vec![allowed as i64 - 1]);
    let at =
        given.first().filter(|_| given.len() == 1).map(|&at| if at < 0 { at + count as i64 } else { at });
    let at = at.and_then(|at| usize::try_from(at).ok()).filter(|&at| at < allowed);
    at.ok_or_else(|| error!(InvalidArgument, "position {given:?} is not in a sequence of {count}"))
}

/// The rule that makes a list of its operands, if any.
pub fn list_of() -> Rule {
    Rule::new(0..=Rule::ANY, |args| match args.all()[..] {
        [] => Ok(args.trace.constant(List::new([])?.into_scalar()?)),
        ref items => Ok(making(items, |call| List::new(call.operands.iter().cloned()))),
    })
}

/// `(list, item, position?)`
pub fn append() -> Rule {
    Rule::new(2..=3, |args| {
        Ok(making(&args.all(), |call| {
            let list = List::of(&call.operands[0])?;
            list.inserting(position(call, 2, list.count(), list.count() + 1)?, call.operands[1].clone())
        }))
    })
}

/// The rule that stacks a list of tensors like `item` along a new first axis. If the list is empty, only
/// what is `declared` of an item can give the sizes that were not inferred.
pub fn stack(item: Fact, declared: Option<Fact>) -> Rule {
    let stated =
        declared.and_then(|fact| fact.dims).filter(|dims| item.rank().is_none_or(|rank| rank == dims.len()));
    let size = |(axis, dim): (usize, &Dim)| dim.size().or_else(|| stated.as_ref()?[axis].size()).unwrap_or(0);
    let sizes = item.dims.as_ref().or(stated.as_ref()).into_iter().flatten().enumerate().map(size);
    let empty: Vec<usize> = [0].into_iter().chain(sizes).collect();
    let dims = item.dims.as_ref().map(|dims| [UNKNOWN].iter().chain(dims).copied().collect());
    let fact = Fact::new(item.dtype, dims);
    Rule::unary(move |list| {
        let empty = empty.clone();
        Val::hosted(&[list], fact.clone(), move |call| {
            let items = List::of(&call.operands[0])?.to_vec();
            if items.is_empty() { Tensor::empty(item.dtype, &empty) } else { call.stack(&items) }
        })
    })
}

fn item_at<'a>(operands: &[Val<'a>], item: &Fact) -> Val<'a> {
    Val::hosted(operands, item.clone(), |call| {
        let list = List::of(&call.operands[0])?;
        let found = list.get(position(call, 1, list.count(), list.count()).unwrap_or(usize::MAX));
        found.ok_or_else(|| error!(InvalidArgument, "the position is not among the {} items", list.count()))
    })
}

fn count(list: Val) -> Val {
    Val::hosted(&[list], Fact::shaped(DType::I64, &[]), |call| {
        Ok(Tensor::scalar(List::of(&call.operands[0])?.count() as i64))
    })
}

/// The operands are the tensor, and maybe the size of all parts or of each.
fn split(call: &Hosted, along: i64, keeps_axis: bool) -> Result<List> {
    let (x, given) = (&call.operands[0], call.operands.get(1).map(call.read).transpose()?);
    let axis = axis(along, x.shape().len())?;
    let (len, mut start) = (x.shape()[axis] as i64, 0);
    let sizes = match given.as_ref().map(|given| (given.shape().len(), given.to_ints())) {
        Some((1.., sizes)) => sizes?,
        single => {
            let each = single.map_or(Ok(vec![1]), |(_, size)| size)?[0];
            ensure!(each > 0, "the size of a part must be positive");
            (0..len)
                .step_by(each as usize)
                .take(List::MAX_ITEMS + 1)
                .map(|start| each.min(len - start))
                .collect()
        }
    };
    ensure!(sizes.len() <= List::MAX_ITEMS, "a tensor can be split into at most {} parts", List::MAX_ITEMS);
    let fills = sizes.iter().all(|size| (0..=len).contains(size))
        && sizes.iter().map(|&size| i128::from(size)).sum::<i128>() == len.into();
    ensure!(fills, "the sizes of the parts must add up to the size of the axis");
    List::new(sizes.into_iter().map(|size| {
        let part = x.layout().slice(axis, start, size as usize, 1);
        start += size as usize;
        x.view(if keeps_axis {
            part
        } else {
            part.select((0..x.shape().len()).filter(|&other| other != axis))
        })
    }))
}

fn join(call: &Hosted, along: i64, new_axis: bool) -> Result<Tensor> {
    let (cpu, cancel) = (hilt_cpu::Cpu::plain(), Cancel::default());
    let mut items =
        List::of(&call.operands[0])?.to_vec().iter().map(call.read).collect::<Result<Vec<_>>>()?;
    let first = items.first().ok_or_else(|| error!(InvalidArgument, "the sequence is empty"))?;
    let axis = axis(along, first.shape().len() + usize::from(new_axis))?;
    for item in items.iter_mut().filter(|_| new_axis) {
        *item = cpu.evaluate(&Prim::Unsqueeze([axis][..].into()), std::slice::from_ref(item), &cancel)?;
    }
    cpu.evaluate(&Prim::Concat { axis }, &items, call.cancel)
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let (first, holder) =
        site.inputs.first().cloned().flatten().unwrap_or((Fact::new(DType::F32, None), None));
    let item = match &holder {
        Some(Holder::Sequence(item)) => item.clone(),
        _ => Fact::new(DType::F32, None),
    };
    let loose = |fact: &Fact| Holder::Sequence(fact.clone()).loosened();
    let (rule, gives) = match op_type {
        "SequenceEmpty" => {
            (list_of(), Some(loose(&Fact::new(site.dtype_attr("dtype")?.unwrap_or(DType::F32), None))))
        }
        "SequenceConstruct" => {
            let common =
                site.inputs.iter().flatten().fold(first.clone(), |common, (fact, _)| common.either(fact));
            (list_of(), Some(Holder::Sequence(common)))
        }
        "SequenceInsert" => (append(), Some(loose(&item))),
        "SequenceErase" => {
            let erase = |call: &Hosted| {
                let mut items = List::of(&call.operands[0])?.to_vec();
                items.remove(position(call, 1, items.len(), items.len())?);
                List::new(items)
            };
            (Rule::new(1..=2, move |args| Ok(making(&args.all(), erase))), holder)
        }
        "SequenceAt" => (Rule::binary(move |list, at| item_at(&[list, at], &item)), None),
        "SequenceLength" => (Rule::unary(count), None),
        "SplitToSequence" => {
            let (along, keeps_axis) =
                (site.attrs.or("axis", 0)?, site.attrs.or("keepdims", true)? || site.dtype(1).is_some());
            let rank = first.rank().map(|rank| rank.saturating_sub(usize::from(!keeps_axis)));
            let rule = Rule::new(1..=2, move |args| {
                Ok(making(&args.all(), move |call| split(call, along, keeps_axis)))
            });
            (
                rule,
                Some(Holder::Sequence(Fact::new(first.dtype, rank.map(|rank| vec![UNKNOWN; rank].into())))),
            )
        }
        "ConcatFromSequence" => {
            let (along, new_axis) = (site.attrs.required("axis")?, site.attrs.or("new_axis", false)?);
            let fact = Fact::new(
                item.dtype,
                item.rank().map(|rank| vec![UNKNOWN; rank + usize::from(new_axis)].into()),
            );
            (
                Rule::unary(move |list| {
                    Val::hosted(&[list], fact.clone(), move |call| join(call, along, new_axis))
                }),
                None,
            )
        }
        "Optional" => {
            let (item, inner) = if site.dtype(0).is_some() {
                (first, holder)
            } else {
                site.declared.take().unwrap_or((first, holder))
            };
            (list_of(), Some(Holder::Optional(item.without_value(), inner.map(Box::new))))
        }
        "OptionalHasElement" => match holder {
            Some(Holder::Optional(..)) => (Rule::unary(|list| count(list).greater(0.0)), None),
            _ => (
                Rule::new(0..=1, |args| Ok(args.trace.constant(Tensor::boolean(args.get(0).is_some())))),
                None,
            ),
        },
        "OptionalGetElement" => match holder {
            Some(Holder::Optional(item, inner)) => {
                (Rule::unary(move |list| item_at(&[list], &item)), inner.map(|inner| *inner))
            }
            other => (Rule::unary(|x| x), other),
        },
        "Identity" => (Rule::unary(|x| x), holder),
        _ => return Ok(None),
    };
    site.gives = gives;
    Ok(Some(rule))
}
