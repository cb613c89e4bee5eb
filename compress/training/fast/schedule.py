"""The loop shapes that the kernels share. Arrays are channels-last and of any size: the last vector is masked."""

from collections.abc import Sequence

import halide as hl

from compress.training.fast.linking import TARGET

LANES = TARGET.natural_vector_size(hl.Float(32))
c, x, y, n, lane = (hl.Var(name) for name in ("c", "x", "y", "n", "lane"))


def arrays(*dimensions: int) -> list[hl.ImageParam]:
    return [hl.ImageParam(hl.Float(32), count) for count in dimensions]


def extent(array: hl.ImageParam, axis: int) -> hl.Expr:
    return array.dim(axis).extent()


def vectorise(stage: hl.Func | hl.Stage, *order: hl.Var | hl.RVar) -> None:
    """`order` lists the loops from the innermost, with `c` standing for the one over vectors of channels."""
    stage.split(c, c, lane, LANES, hl.TailStrategy.GuardWithIf).reorder(lane, *order).vectorize(lane)


def store(indices: Sequence[hl.Var], value: hl.Expr, order: Sequence[hl.Var] = (c,)) -> hl.Func:
    func = hl.Func()
    func[tuple(indices)] = value
    vectorise(func.compute_root(), *order)
    return func


def _sums(
    at: tuple[hl.Var, ...], terms: Sequence[hl.Expr], order: Sequence[hl.Var | hl.RVar]
) -> tuple[hl.Func, list[hl.Expr]]:
    func = hl.Func()
    func[at] = hl.Tuple([hl.f32(0)] * len(terms))
    sums = [func[at][i] for i in range(len(terms))] if len(terms) > 1 else [hl.Expr(func[at])]
    func[at] = hl.Tuple([total + term for total, term in zip(sums, terms, strict=True)])
    vectorise(func.compute_root(), c)
    vectorise(func.update(), *order)
    return func, sums


def image_sums(terms: Sequence[hl.Expr], *order: hl.Var | hl.RVar) -> list[hl.Expr]:
    """For each channel and image."""
    func, sums = _sums((c, n), terms, (*order, n))
    func.update().parallel(n)
    return sums


def totals(terms: Sequence[hl.Expr], images: hl.Expr) -> list[hl.Expr]:
    """For each channel. Images are added in order, so the result does not depend on the number of threads."""
    each = hl.RDom([(0, images)])
    funcs = [hl.Func() for _ in terms]
    for func, term in zip(funcs, terms, strict=True):
        func[c, n] = term
    return _sums((c,), [func[c, each.x] for func in funcs], (c, each.x))[1]
