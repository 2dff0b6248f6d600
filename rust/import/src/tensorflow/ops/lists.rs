//! TensorFlow 2's tensor lists, and TensorFlow 1's tensor arrays.
//!
//! An array is a handle and a "flow", a dummy value that orders its ops. Here the flow is the list itself,
//! and the handle is not used.

use hilt_core::{DType, Dim, Dims, Fact, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::{Rule, Val};

use super::{Use, host};
use crate::tensorflow::known::{Items, Kind, both};
use crate::tensorflow::list::TensorList;
use crate::tensorflow::values;

fn ints(call: &Hosted, index: usize) -> Result<Vec<i64>> {
    (call.read)(&call.operands[index])?.to_ints()
}

fn int(call: &Hosted, index: usize) -> Result<i64> {
    match ints(call, index)?[..] {
        [value] => Ok(value),
        _ => Err(error!(InvalidArgument, "expected one integer, but got {:?}", call.operands[index])),
    }
}

/// The shape that a list of sizes stands for. A scalar is any shape.
fn as_dims(sizes: &Tensor) -> Result<Option<Dims>> {
    Ok((sizes.shape().len() == 1).then_some(sizes.to_ints()?.into_iter().map(Dim::declared).collect()))
}

fn shape_operand(call: &Hosted, index: Option<usize>) -> Result<Option<Dims>> {
    index.map_or(Ok(None), |index| as_dims(&(call.read)(&call.operands[index])?))
}

fn hosted(
    operands: usize,
    results: Vec<Fact>,
    body: impl Fn(&Hosted) -> Result<Tensors> + Clone + Send + Sync + 'static,
) -> Rule {
    Rule::many(operands..=operands, results.len(), move |args| {
        Ok(args.trace.on_host(&args.all(), &results, body.clone()))
    })
}

fn giving(
    operands: usize,
    fact: Fact,
    body: impl Fn(&Hosted) -> Result<Tensor> + Clone + Send + Sync + 'static,
) -> Rule {
    hosted(operands, vec![fact], move |call| Ok(Tensors::from_iter([body(call)?])))
}

fn making(
    operands: usize,
    body: impl Fn(&Hosted) -> Result<TensorList> + Clone + Send + Sync + 'static,
) -> Rule {
    giving(operands, Fact::shaped(DType::Resource, &[]), move |call| body(call)?.into_scalar())
}

fn list_at(call: &Hosted, index: usize) -> Result<TensorList> {
    TensorList::of(&call.operands[index], None).cloned()
}

fn gather(call: &Hosted, list: &TensorList, indices: &[i64], asked: &Option<Dims>) -> Result<Tensor> {
    let items = list.get_each(indices.iter().copied(), |_| asked.clone())?;
    if items.is_empty() { list.zeros(&[0], asked) } else { call.stack(&items) }
}

/// All the items along their first axis, and their lengths. `leading` has those of any that are not set.
fn concat(call: &Hosted, list: &TensorList, rest: &Option<Dims>, leading: &[i64]) -> Result<Tensors> {
    let asked = |len: Option<&i64>| behind(len.copied().map_or(UNKNOWN, Dim::declared), rest.clone());
    let items = list.get_each(0..list.count() as i64, |index| asked(leading.get(index as usize)))?;
    let items = items.iter().map(call.read).collect::<Result<Vec<_>>>()?;
    let joined = match items.is_empty() {
        true => TensorList::new(Fact::new(list.item.dtype, None), None)
            .zeros(&[], &both(&asked(Some(&0)), &list.item.dims))?,
        false => Tensor::concat(&items)?,
    };
    let lengths: Vec<i64> = items.iter().map(|item| item.shape()[0] as i64).collect();
    Ok(Tensors::from_iter([joined, Tensor::from_slice(&[lengths.len()], &lengths)?]))
}

fn split(mut list: TensorList, whole: &Tensor, lengths: &[i64]) -> Result<TensorList> {
    let (whole, mut start) = (whole.clone().into_owned()?, 0);
    let len = whole.shape().first().map_or(-1, |&len| len as i64);
    let fills = lengths.iter().all(|length| (0..=len).contains(length)) && lengths.iter().sum::<i64>() == len;
    ensure!(fills, "the lengths must add up to the size of the first axis");
    for (index, &length) in (0..).zip(lengths) {
        list = list.with(index, whole.view(whole.layout().slice(0, start, length as usize, 1)), true)?;
        start += length as usize;
    }
    Ok(list)
}

fn behind(first: Dim, dims: Option<Dims>) -> Option<Dims> {
    dims.map(|dims| [first].into_iter().chain(dims).collect())
}

fn without_first(dims: Option<Dims>) -> Option<Dims> {
    dims.and_then(|dims| dims.get(1..).map(Dims::from))
}

impl Use<'_> {
    fn items(&self, input: usize) -> Items {
        match self.inputs.get(input) {
            Some((_, Kind::List(items))) => items.clone(),
            _ => Items { declared: None, held: Some(None) },
        }
    }

    fn dims(&self, input: usize) -> Option<Dims> {
        self.inputs.get(input)?.0.dims.clone()
    }

    /// The size of a vector.
    fn length(&self, input: usize) -> Dim {
        self.dims(input).and_then(|dims| dims.first().copied()).unwrap_or(UNKNOWN)
    }

    /// What is known of the shape that an input stands for.
    fn stated(&self, input: usize) -> Option<Dims> {
        host::stated(&self.inputs.get(input)?.0).map(Dims::from_iter)
    }

    /// A new list, with the shape that input `stated` gives its items and maybe some like `held`.
    fn gives_new(&mut self, stated: usize, held: Option<Option<Dims>>) {
        self.gives = vec![Kind::List(Items { declared: self.stated(stated), held })];
    }

    /// The list that is input `list`, with more items like `held`.
    fn gives_more(&mut self, list: usize, held: Option<Dims>) {
        self.gives = vec![Kind::List(self.items(list).with(&held))];
    }
}

fn tensor_list(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let dtype: DType = site.attrs.or("element_dtype", DType::F32)?;
    let new = move |call: &Hosted, shape, most| {
        Ok::<_, hilt_core::Error>(TensorList::new(
            Fact::declared(dtype, shape_operand(call, Some(shape))?)?,
            most,
        ))
    };
    let (items, like) = (site.items(0), |dims| Fact::new(dtype, dims));
    let item = |site: &Use, stated| both(&items.dims(), &site.stated(stated));
    Ok(Some(match op_type {
        "Empty" => {
            site.gives_new(0, None);
            making(2, move |call| new(call, 0, usize::try_from(int(call, 1)?).ok()))
        }
        "Reserve" => {
            site.gives_new(0, None);
            making(2, move |call| new(call, 0, None)?.resized(int(call, 1)?))
        }
        "FromTensor" => {
            site.gives_new(1, Some(without_first(site.dims(0))));
            making(2, move |call| new(call, 1, None)?.with_rows(None, call.operands[0].clone()))
        }
        "Scatter" | "ScatterV2" => {
            site.gives_new(2, Some(without_first(site.dims(0))));
            making(3 + usize::from(op_type == "ScatterV2"), move |call| {
                let len = if call.operands.len() > 3 { int(call, 3)? } else { -1 };
                let list = new(call, 2, usize::try_from(len).ok())?.resized(len.max(0))?;
                list.with_rows(Some(&ints(call, 1)?), call.operands[0].clone()).map(TensorList::unbounded)
            })
        }
        "ScatterIntoExistingList" => {
            site.gives_more(0, without_first(site.dims(1)));
            making(3, |call| list_at(call, 0)?.with_rows(Some(&ints(call, 2)?), call.operands[1].clone()))
        }
        "Split" => {
            site.gives_new(1, Some(behind(UNKNOWN, without_first(site.dims(0)))));
            making(3, move |call| split(new(call, 1, None)?, &call.operands[0], &ints(call, 2)?))
        }
        "SetItem" => {
            let grows = site.attrs.or("resize_if_index_out_of_bounds", false)?;
            site.gives_more(0, site.dims(2));
            making(3, move |call| {
                list_at(call, 0)?.with(int(call, 1)?, call.operands[2].clone().into_owned()?, grows)
            })
        }
        "PushBack" => {
            site.gives_more(0, site.dims(1));
            making(2, |call| {
                list_at(call, 0).and_then(|list| {
                    list.clone().with(list.count() as i64, call.operands[1].clone().into_owned()?, true)
                })
            })
        }
        "Resize" => {
            site.gives = vec![Kind::List(items)];
            making(2, |call| list_at(call, 0)?.resized(int(call, 1)?))
        }
        "PopBack" => {
            let results = vec![Fact::shaped(DType::Resource, &[]), like(item(site, 1))];
            site.gives = vec![Kind::List(items)];
            hosted(2, results, |call| {
                let (list, asked) = (list_at(call, 0)?, shape_operand(call, Some(1))?);
                let (last, item) = (list.count() as i64 - 1, list.get(list.count() as i64 - 1, &asked)?);
                Ok(Tensors::from_iter([list.resized(last)?.into_scalar()?, item]))
            })
        }
        "GetItem" => giving(3, like(item(site, 2)), move |call| {
            TensorList::of(&call.operands[0], Some(dtype))?.get(int(call, 1)?, &shape_operand(call, Some(2))?)
        }),
        "Stack" => {
            let (len, known) = (Dim::declared(site.attrs.or("num_elements", -1i64)?), item(site, 1));
            giving(2, like(behind(len, known.clone())), move |call| {
                let list = list_at(call, 0)?;
                ensure!(
                    len == UNKNOWN || len == list.count() as i64,
                    "the list has {} items, not {len}",
                    list.count()
                );
                gather(
                    call,
                    &list,
                    &Vec::from_iter(0..list.count() as i64),
                    &both(&shape_operand(call, Some(1))?, &known),
                )
            })
        }
        "Gather" => giving(3, like(behind(site.length(1), item(site, 2))), |call| {
            gather(call, &list_at(call, 0)?, &ints(call, 1)?, &shape_operand(call, Some(2))?)
        }),
        "Concat" | "ConcatV2" => {
            let (stated, is_new) = (values::shape(&mut site.attrs, "element_shape")?, op_type == "ConcatV2");
            let results = vec![
                like(behind(UNKNOWN, without_first(item(site, 1)))),
                Fact::new(DType::I64, behind(UNKNOWN, Some(Dims::new()))),
            ];
            hosted(if is_new { 3 } else { 1 }, results, move |call| {
                let (list, asked) =
                    (list_at(call, 0)?, both(&stated, &shape_operand(call, is_new.then_some(1))?));
                let leading = if is_new { ints(call, 2)? } else { Vec::new() };
                let same = asked
                    .iter()
                    .flat_map(|dims| dims.first())
                    .filter_map(Dim::get)
                    .flat_map(|len| vec![len; list.count()]);
                concat(
                    call,
                    &list,
                    &without_first(both(&asked, &list.item.dims)),
                    &same.chain(leading).collect::<Vec<_>>(),
                )
            })
        }
        "Length" => giving(1, Fact::shaped(DType::I32, &[]), |call| {
            Ok(Tensor::scalar(list_at(call, 0)?.count() as i32))
        }),
        "ElementShape" => {
            let (dtype, rank) = (
                site.attrs.required("shape_type")?,
                items.declared.map(|dims| [Dim::from(dims.len() as i64)][..].into()),
            );
            Rule::unary(move |list| {
                let sizes =
                    Val::hosted(&[list], Fact::new(DType::I64, rank.clone()), |call| {
                        match list_at(call, 0)?.item.declared_dims() {
                            Some(dims) => Tensor::from_slice(&[dims.len()], &dims),
                            None => Ok(Tensor::scalar(-1i64)),
                        }
                    });
                sizes.cast(dtype)
            })
        }
        _ => return Ok(None),
    }))
}

/// Each op but the first has the handle first, and the flow last.
fn tensor_array(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let (dtype, flow) = (site.attrs.or("dtype", DType::F32)?, site.inputs.len().saturating_sub(1));
    let stated = values::shape(&mut site.attrs, "element_shape")?;
    let (item, like) = (both(&site.items(flow).dims(), &stated), |dims| Fact::new(dtype, dims));
    site.taken.start = usize::from(!op_type.is_empty());
    Ok(Some(match op_type {
        "" => {
            let grows = site.attrs.or("dynamic_size", false)?;
            // These only let TensorFlow free items early, or name the array.
            site.attrs.0.retain(|(name, _)| {
                !matches!(&**name, "clear_after_read" | "identical_element_shapes" | "tensor_array_name")
            });
            site.gives = vec![Kind::Plain, Kind::List(Items { declared: stated.clone(), held: None })];
            let new = making(1, move |call| {
                let len = int(call, 0)?;
                TensorList::new(
                    Fact::new(dtype, stated.clone()),
                    usize::try_from(len).ok().filter(|_| !grows),
                )
                .resized(len)
            });
            Rule::many(1..=1, 2, move |args| Ok(new.apply(args.trace, &args.all())?.repeat(2)))
        }
        "Write" => {
            site.gives_more(flow, site.dims(2));
            making(3, |call| {
                list_at(call, 2)?.unwritten(&ints(call, 0)?)?.with(
                    int(call, 0)?,
                    call.operands[1].clone().into_owned()?,
                    true,
                )
            })
        }
        "Scatter" => {
            site.gives_more(flow, without_first(site.dims(2)));
            making(3, |call| {
                list_at(call, 2)?
                    .unwritten(&ints(call, 0)?)?
                    .with_rows(Some(&ints(call, 0)?), call.operands[1].clone())
            })
        }
        "Split" => {
            site.gives_more(flow, behind(UNKNOWN, without_first(site.dims(1))));
            making(3, |call| split(list_at(call, 2)?, &call.operands[0], &ints(call, 1)?))
        }
        "Read" => giving(2, like(item.clone()), move |call| {
            TensorList::of(&call.operands[1], Some(dtype))?.get(int(call, 0)?, &item)
        }),
        "Gather" => giving(2, like(behind(site.length(1), item.clone())), move |call| {
            gather(call, &list_at(call, 1)?, &ints(call, 0)?, &item)
        }),
        "Concat" => {
            let rest = both(&without_first(item), &values::shape(&mut site.attrs, "element_shape_except0")?);
            let results = vec![
                like(behind(UNKNOWN, rest.clone())),
                Fact::new(DType::I64, behind(UNKNOWN, Some(Dims::new()))),
            ];
            hosted(1, results, move |call| concat(call, &list_at(call, 0)?, &rest, &[]))
        }
        "Size" => giving(1, Fact::shaped(DType::I32, &[]), |call| {
            Ok(Tensor::scalar(list_at(call, 0)?.count() as i32))
        }),
        _ => return Ok(None),
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let array = op_type.strip_prefix("TensorArray").and_then(|rest| rest.strip_suffix("V3"));
    match (array, op_type.strip_prefix("TensorList").or((op_type == "EmptyTensorList").then_some("Empty"))) {
        (Some(name), _) => tensor_array(name, site),
        (_, Some(name)) => tensor_list(name, site),
        _ => Ok(None),
    }
}
