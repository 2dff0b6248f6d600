//! Ops between a sparse tensor and a dense one. None reads more of the dense one than its result needs.

use hilt_core::prim::Reduction::Sum;
use hilt_core::{DType, Fact, Prim, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::{Args, Rule, Val};

use super::moving::{Run, placed};
use super::tensor::{Sparse, dense_shape, position, sizes, strides};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{computed, dense, dim, integers, size, sized, some, stated};

/// `(indices, shape, values, default)`. One value may stand for all, and indices of one axis may lack it.
fn densified(operands: &[Tensor], is_ordered: bool) -> Result<Tensor> {
    let (indices, values, default) = (&operands[0], &operands[2], &operands[3]);
    let shape = sizes(&operands[1])?;
    let [count, width] = [0, 1].map(|axis| indices.shape().get(axis).copied().unwrap_or(1));
    let suits = indices.shape().len() <= 2 && width == shape.len() && (width > 0 || count <= 1);
    ensure!(suits, "the indices {indices:?} do not suit the dense shape {shape:?}");
    ensure!(default.shape().is_empty(), "the default must be a scalar, but is {default:?}");
    let (sparse, step) = (Sparse { count, indices: integers(indices)?, shape }, values.shape().len());
    let sparse = if step == 0 { sparse } else { sparse.holding(values)? }.in_bounds()?;
    if is_ordered {
        sparse.check_order()?;
    }
    let strides = strides(&sparse.shape)?.0;
    let run = |(entry, index)| Run::one(entry * step, position(index, &strides) as usize);
    placed(&dense_shape(&sparse.shape)?, values, Some(default), &mut sparse.entries().enumerate().map(run))
}

/// The same as a step of a rule. Unless the indices must be ordered, the last of equal ones counts.
pub(super) fn to_dense<'a>(operands: [Val<'a>; 4], is_ordered: bool) -> Result<Val<'a>> {
    let rank = operands[1].size().demand_one()?.clamp(0, 64) as usize;
    let dims = stated(&operands[1].fact()).unwrap_or(vec![UNKNOWN; rank]);
    Ok(computed(
        operands[0].trace,
        &operands,
        &[dense(operands[2].dtype(), Some(dims))],
        move |operands, _| Ok(Tensors::from_iter([densified(operands, is_ordered)?])),
    )[0])
}

/// `(indices, values, shape, sizes)`: where each entry is in a tensor of `sizes`, which is the dense shape or, if
/// it `stretches`, broadcasts to it.
fn positions(operands: &[Tensor], stretches: bool) -> Result<Tensor> {
    let (sparse, sizes) = (Sparse::of(operands)?.in_bounds()?, sizes(&operands[3])?);
    let fits = |(&size, &whole): (&i64, &i64)| size == whole || size == 1;
    let broadcasts =
        sizes.len() <= sparse.rank() && sizes.iter().rev().zip(sparse.shape.iter().rev()).all(fits);
    ensure!(
        sizes == sparse.shape || (stretches && broadcasts),
        "the dense operand's shape {sizes:?} does not suit the dense shape {:?}",
        sparse.shape
    );
    let mut strides = strides(&sizes)?.0;
    strides.iter_mut().zip(&sizes).filter(|(_, size)| **size == 1).for_each(|(stride, _)| *stride = 0);
    Tensor::build_as(&[sparse.count], |positions| {
        let each = sparse.entries().map(|index| position(&index[index.len() - sizes.len()..], &strides));
        positions.iter_mut().zip(each).for_each(|(slot, position)| *slot = position);
        Ok(())
    })
}

/// The [`positions`] for the operands `(indices, values, shape, dense)`.
fn positions_in<'a>(args: &Args<'a>, stretches: bool) -> Val<'a> {
    let result = sized(DType::I64, &[dim(&args[1].fact(), 0)]);
    computed(args.trace, &[args[0], args[1], args[2], args[3].shape()], &[result], move |operands, _| {
        Ok(Tensors::from_iter([positions(operands, stretches)?]))
    })[0]
}

/// `(indices, values, shape, sizes)`: for a product with a matrix of `sizes`, the row that each entry adds to, the
/// one that it multiplies, and the number of rows.
fn terms(operands: &[Tensor], is_transposed: bool) -> Result<Tensors> {
    let (sparse, sizes) = (Sparse::of(operands)?.in_bounds()?, sizes(&operands[3])?);
    let (outer, inner) = if is_transposed { (1, 0) } else { (0, 1) };
    ensure!(sparse.rank() == 2, "the sparse operand must be a matrix, but has shape {:?}", sparse.shape);
    let (rows, depth) = (sparse.shape[outer], sparse.shape[inner]);
    ensure!(sizes.first() == Some(&depth), "cannot multiply [{rows}, {depth}] by {sizes:?}");
    let column = |axis: usize| {
        Tensor::from_slice(&[sparse.count], &sparse.entries().map(|index| index[axis]).collect::<Vec<_>>())
    };
    Ok(Tensors::from_iter([column(outer)?, column(inner)?, Tensor::scalar(rows)]))
}

/// The most entries that are added up in turn. A long text's thousands would lose digits that TensorFlow keeps.
const GROUP: usize = 64;

/// `(segment_ids, num_segments?)`: how many entries each segment has, each entry's group, and each group's segment.
fn groups(operands: &[Tensor]) -> Result<Tensors> {
    ensure!(operands[0].shape().len() == 1, "the segment ids must be a vector, but are {:?}", operands[0]);
    let ids = integers(&operands[0])?;
    ensure!(
        ids.is_sorted() && ids.first() >= Some(&0) || ids.is_empty(),
        "the segment ids must be sorted, and not negative"
    );
    let least = ids.last().map_or(0, |&last| last as usize + 1);
    let count = operands
        .get(1)
        .map_or(Ok(least), |count| size(count, "the number of segments").map(|n| n as usize))?;
    ensure!(least <= count, "segment {} is not among {count} segments", least - 1);
    let sizes = Tensor::build_as::<i64>(&[count], |sizes| {
        ids.iter().for_each(|&id| sizes[id as usize] += 1);
        Ok(())
    })?;
    let (mut groups, mut owners) = (Vec::with_capacity(ids.len()), Vec::new());
    for group in ids.chunk_by(i64::eq).flat_map(|segment| segment.chunks(GROUP)) {
        groups.extend(std::iter::repeat_n(owners.len() as i64, group.len()));
        owners.push(group[0]);
    }
    let [groups, owners] = [groups, owners].map(|ids| Tensor::from_slice(&[ids.len()], &ids));
    Ok(Tensors::from_iter([sizes, groups?, owners?]))
}

/// What a segment's sum is divided by, given its size.
type Divisor = Option<for<'a> fn(Val<'a>) -> Val<'a>>;

/// `(table, indices, segment_ids, num_segments?)`
fn segment_sums<'a>(args: &Args<'a>, divisor: Divisor) -> Result<Val<'a>> {
    let (table, ids) = (args[0], args[2]);
    let counted = args.get(3).and_then(|count| count.fact().each()?.first()?.size());
    let result = dense(DType::I64, Some(vec![counted.map_or(UNKNOWN, |count| (count as i64).into())]));
    let results = [result, some(DType::I64), some(DType::I64)];
    let found = computed(args.trace, &args.all()[2..], &results, |operands, _| groups(operands));
    let (sizes, groups, owners) = (found[0], found[1], found[2]);
    let indices = args[1].check(args[1].shape().same_sizes(ids.shape()), "each index needs one segment");
    let (count, width) = (sizes.dim(0), table.shape().part(1, i64::MAX).product());
    let rows = table.resized(&[table.dim(0), width]).gather(indices.flat(), 0, 0, false);
    let sums =
        rows.then(Prim::Scatter(Sum), &[groups, owners.dim(0)]).then(Prim::Scatter(Sum), &[owners, count]);
    let by =
        |divisor: for<'b> fn(Val<'b>) -> Val<'b>| divisor(sizes.max(1.0).cast(sums.dtype())).unsqueeze(&[1]);
    Ok(divisor.map_or(sums, |divisor| sums / by(divisor)).reshape(table.shape_with(0, count)))
}

fn segment_rule(name: &str, site: &mut Use) -> Result<Option<Rule>> {
    let (name, operands) = name.strip_suffix("WithNumSegments").map_or((name, 3), |name| (name, 4));
    let divisor: Divisor = match name {
        "Sum" => None,
        "Mean" => Some(|size| size),
        "SqrtN" => Some(|size| size.sqrt()),
        _ => return Ok(None),
    };
    site.attrs.optional::<DType>("Tsegmentids")?;
    site.attrs.optional::<bool>("sparse_gradient")?;
    Ok(Some(Rule::new(operands..=operands, move |args| segment_sums(args, divisor))))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let cwise = |op: for<'a> fn(Val<'a>, Val<'a>) -> Val<'a>| {
        Rule::new(4..=4, move |args| {
            Ok(op(args[1].flat(), args[3].flat().gather(positions_in(args, true), 0, 0, false)))
        })
    };
    Ok(Some(match op_type {
        "SparseToDense" => {
            let is_ordered = site.attrs.or("validate_indices", true)?;
            Rule::new(4..=4, move |args| to_dense([0, 1, 2, 3].map(|index| args[index]), is_ordered)).like(2)
        }
        "SparseDenseCwiseAdd" => cwise(|a, b| a + b),
        "SparseDenseCwiseMul" => cwise(|a, b| a * b),
        "SparseDenseCwiseDiv" => cwise(|a, b| a / b),
        "SparseTensorDenseAdd" => Rule::new(4..=4, |args| {
            let [values, column] = [1, 3].map(|index| args[index].flat().unsqueeze(&[1]));
            Ok(column.scatter_rows(positions_in(args, false), values, Some(Sum)).reshape(args[3].shape()))
        }),
        "SparseTensorDenseMatMul" => {
            let [turns_a, turns_b] = [site.attrs.or("adjoint_a", false)?, site.attrs.or("adjoint_b", false)?];
            let product = Rule::new(4..=4, move |args| {
                if args[3].rank()? != 2 {
                    return Err(error!(InvalidArgument, "the dense operand must be a matrix"));
                }
                let matrix = if turns_b { args[3].transpose([1, 0]) } else { args[3] };
                let results = [some(DType::I64), some(DType::I64), Fact::shaped(DType::I64, &[])];
                let found = computed(
                    args.trace,
                    &[args[0], args[1], args[2], matrix.shape()],
                    &results,
                    move |operands, _| terms(operands, turns_a),
                );
                let terms = matrix.gather(found[1], 0, 0, false) * args[1].flat().unsqueeze(&[1]);
                Ok(terms.then(Prim::Scatter(Sum), &[found[0], found[2]]))
            });
            product.like(1)
        }
        _ => return op_type.strip_prefix("SparseSegment").map_or(Ok(None), |name| segment_rule(name, site)),
    }))
}
