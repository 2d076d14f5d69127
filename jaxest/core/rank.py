"""Judge the rank of a triangle, and find its null space, entry by entry as in `algebra`."""

from jaxest.core.algebra import length, set_diagonal
from jaxest.core.entries import (
    Condition,
    Entry,
    Matrix,
    abs2,
    any_of,
    conj,
    epsilon,
    full,
    larger,
    less,
    sqrt,
    where,
)

# With its columns scaled to unit length, a design's singular values below this many ε of the
# largest count as zero. Rounding leaves about 3 ε there, and the contract starts at 100 ε.
CUTOFF = 16
PIVOT_FLOOR = 8  # in ε: pivots and eigenvalues this small are indistinguishable from zero
SWEEPS = 40  # of Jacobi's method, whose convergence is quadratic and takes about six


def is_clearly_full(inflation: Entry, p: int, eps: float) -> Condition:
    """The inflation is at least 1/σ² for every singular value σ, and none of those exceeds √p."""
    return inflation * (p * (CUTOFF * eps) ** 2) < 1.0


def rotate_columns(M: Matrix, i: int, j: int, cos: Entry, sin: Entry) -> None:
    for m in range(M.shape[0]):
        a, b = M[m, i], M[m, j]
        M[m, i] = cos * a + conj(sin) * b
        M[m, j] = cos * b - sin * a


def singular_vectors(W: Matrix, V: Matrix, floor: float) -> None:
    """One-sided Jacobi: W, whose norm is about 1, becomes WV with orthogonal columns.

    A column that has shrunk below the `floor` counts as zero.
    """
    (rows, p), eps = W.shape, epsilon(W[0, 0])
    set_diagonal(V, 1.0)
    for _ in range(SWEEPS):
        settled = True
        for i in range(p):
            for j in range(i + 1, p):
                aa, bb, ab = abs2(W[0, i]), abs2(W[0, j]), conj(W[0, i]) * W[0, j]
                for m in range(1, rows):
                    a, b = W[m, i], W[m, j]
                    aa, bb, ab = aa + abs2(a), bb + abs2(b), ab + conj(a) * b
                turn = (aa > floor * floor) & (bb > floor * floor)
                turn = turn & (abs2(ab) > aa * bb * (rows * eps * eps))
                if any_of(turn):
                    gap = (aa - bb) * 0.5
                    radius = sqrt(gap * gap + abs2(ab))
                    tan = where(turn, ab / where(gap < 0.0, gap - radius, gap + radius), 0.0)
                    cos = 1.0 / sqrt(1.0 + abs2(tan))
                    rotate_columns(W, i, j, cos, cos * tan)
                    rotate_columns(V, i, j, cos, cos * tan)
                    settled = False
        if settled:
            break


def find_null_space(
    R: Matrix, root: Matrix, flat: Matrix, sizes: Matrix, null: Matrix, W: Matrix, V: Matrix
) -> None:
    """Find the flat directions that the data leave open, and set `null` to 1 for each.

    `sizes` are those of the columns of R root. Afterwards the columns of V are directions in z,
    the null ones among them. A coordinate that has a prior keeps its own direction.
    """
    p, eps = root.shape[0], epsilon(sizes[0])
    for j in range(p):
        sizes[j] = where((flat[j] > 0.0) & (sizes[j] > 0.0), sizes[j], 1.0)
        for i in range(p):
            total = R[i, i] * root[i, j]
            for m in range(i + 1, p):
                total = total + R[i, m] * root[m, j]
            W[i, j] = where(flat[j] > 0.0, total / sizes[j], 0.0)
    singular_vectors(W, V, eps / 4)

    largest = full(sizes[0], 1.0)
    for j in range(p):
        null[j] = length(W, j, p)
        largest = larger(largest, null[j])
    cutoff, rounding = largest * (CUTOFF * eps), full(largest, 0.0)
    for j in range(p):
        kept = null[j] > cutoff
        rounding = larger(rounding, where(kept, cutoff / null[j], 0.0))
        null[j] = where(kept, 0.0, flat[j])
    separate(V, null, where(rounding < eps**0.5, rounding, eps**0.5))
    for i in range(p):
        for j in range(p):
            V[i, j] = V[i, j] / sizes[i]


def separate(V: Matrix, null: Matrix, rounding: Entry) -> None:
    """Give each null vector as few coefficients as possible, by Gauss–Jordan elimination.

    Whatever else is left in it is rounding. The columns' scales would blow that up, and it would
    mark coefficients as undetermined that are not.
    """
    p = V.shape[0]
    for j in range(p):
        for k in range(p):
            both = null[j] * null[k] > 0.0
            if k != j and any_of(both):
                pivot, entry = V[0, j], V[0, k]
                for i in range(1, p):
                    better = abs2(V[i, j]) > abs2(pivot)
                    pivot, entry = where(better, V[i, j], pivot), where(better, V[i, k], entry)
                ratio = where(both, entry * conj(pivot) / abs2(pivot), 0.0)
                for i in range(p):
                    V[i, k] = less(V[i, k], ratio, V[i, j])
    for j in range(p):
        least = null[j] * abs2(rounding * length(V, j, p))
        for i in range(p):
            V[i, j] = where(abs2(V[i, j]) < least, 0.0, V[i, j])


def project_out(N: Matrix, count: int, M: Matrix, t: int, by_rows: bool) -> None:
    """Make column t of M, or its row t, orthogonal to the first orthonormal columns of N."""
    p = N.shape[0]
    for _ in range(2):  # the first round leaves ε of what it removed, which can be most of all
        for j in range(count):
            along = full(N[0, 0], 0.0)
            for i in range(p):
                along = along + conj(N[i, j]) * M[t if by_rows else i, i if by_rows else t]
            for i in range(p):
                row, column = t if by_rows else i, i if by_rows else t
                M[row, column] = less(M[row, column], along, N[i, j])


def orthonormalise(N: Matrix) -> None:
    """Columns of zeros stay zero, and so do rows."""
    p = N.shape[0]
    for j in range(p):
        project_out(N, j, N, j, False)
        size = length(N, j, p)
        for i in range(p):
            N[i, j] = where(size > 0.0, N[i, j] / size, 0.0)


def null_columns_last(F: Matrix, null: Matrix) -> None:
    """A bubble sort, which keeps the order of the other columns."""
    p = F.shape[0]
    for end in range(p - 1, 0, -1):
        for j in range(end):
            swap = null[j] > null[j + 1]
            if any_of(swap):
                null[j], null[j + 1] = where(swap, 0.0, null[j]), where(swap, 1.0, null[j + 1])
                for i in range(p):
                    a, b = F[i, j], F[i, j + 1]
                    F[i, j], F[i, j + 1] = where(swap, b, a), where(swap, a, b)
