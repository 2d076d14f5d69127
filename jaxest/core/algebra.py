"""The algebra of a triangle, entry by entry: one source for every kernel.

Numba compiles it with a problem per SIMD lane. JAX can trace it for a problem per GPU thread,
since no branch depends on the data. Results go into matrices that the caller owns.

A triangle T of m columns and k responses is (m + 1) × (m + k). Its first m rows are [R c], with R
upper triangular, RᴴR = XᴴX and Rᴴc = Xᴴy. Its last row has the norm of the part of each response
that the columns cannot reach. The diagonal of R is real and never negative.
"""

from jaxest.core.entries import (
    Block,
    Entry,
    Matrix,
    Real,
    abs2,
    conj,
    dot,
    epsilon,
    full,
    larger,
    less,
    log,
    magnitude,
    real,
    sqrt,
    squares,
    tiny,
    unit,
    where,
)


def set_diagonal(M: Matrix, value: float) -> None:
    """That value on the diagonal, and zeros elsewhere."""
    rows, columns = M.shape
    zero = full(M[0, 0], 0.0)
    for i in range(rows):
        for j in range(columns):
            M[i, j] = zero + value if i == j else zero


def hypot(a: Entry, b: Entry) -> Real:
    scale = unit(larger(magnitude(a), magnitude(b)))
    return sqrt(abs2(a * scale) + abs2(b * scale)) / scale


def length(M: Matrix, j: int, rows: int) -> Real:
    """The norm of the first rows of column j, whose squares may be out of range."""
    peak = magnitude(M[0, j])
    for i in range(1, rows):
        peak = larger(peak, magnitude(M[i, j]))
    scale, total = unit(peak), full(peak, 0.0)
    for i in range(rows):
        total = total + abs2(M[i, j] * scale)
    return sqrt(total) / scale


def add_exactly(sums: Matrix, j: int, term: Entry) -> None:
    """Kahan's summation: row 0 has the sums, and row 1 what rounding has dropped from them."""
    term = term + sums[1, j]
    new = sums[0, j] + term
    sums[1, j] = term - (new - sums[0, j])
    sums[0, j] = new


def negligible(like: Entry) -> float:
    """Below this size, a sum of squares loses digits to underflow."""
    return 4 * (tiny(like) / epsilon(like)) ** 0.5


def absorb(T: Matrix, A: Block, first: int, keep: bool) -> None:
    """Add a block of rows to the triangle, by one Householder reflection per column.

    The block's columns before `first` count as zero, and the others are overwritten.
    Without `keep`, T is left with only its changes.
    """
    size, width = T.shape[0] - 1, T.shape[1]
    for j in range(first, size):
        a, old = A[j], real(T[j, j])
        growth = squares(a)
        new = sqrt(old * old + growth)
        head = old + new  # the reflection's vector is (head, a)
        scale = where(new > negligible(new), 1.0 / (new * head), 0.0)
        rise, inverse = growth * (new * scale), head * scale  # new − old, and 1 / new
        T[j, j] = new if keep else rise
        for k in range(j + 1, width):
            overlap, r = dot(a, A[k]), T[j, k]
            # As a small change to r, so that rounding builds up slowly over many blocks.
            T[j, k] = (r if keep else full(r, 0.0)) + less(overlap, rise, r) * inverse
            # A[k] is read again, because a CPU's registers cannot hold it beside a.
            A[k] = less(A[k], (overlap + head * r) * scale, a)
    for k in range(size, width):
        old, growth = real(T[size, k]), squares(A[k])
        new = sqrt(old * old + growth)
        T[size, k] = new if keep else where(new > 0.0, growth / (old + new), new)


def fill_block(A: Block, M: Matrix, top: int, rows: int, first: int) -> None:
    """With up to that many rows of M, from row `top` and column `first` on, and then with zeros."""
    for j in range(first, M.shape[1]):
        for i in range(A.shape[1]):
            A[j, i] = M[top + i, j] if i < rows else full(M[0, 0], 0.0)


def merge(T: Matrix, others: Matrix, top: int, A: Block) -> None:
    """Absorb the triangle that starts at row `top` of `others`. A is working space."""
    for start in range(0, T.shape[0], A.shape[1]):
        fill_block(A, others, top + start, T.shape[0] - start, start)
        absorb(T, A, start, True)


def rotate_in(T: Matrix, row: Matrix, first: int) -> None:
    """Add one row to the triangle, by Givens rotations. The row is overwritten.

    This is slower than `absorb`. But it keeps small rows accurate beside huge ones, and a triangle
    of fewer rows than columns keeps its other rows exactly zero.
    """
    size, width = T.shape[0] - 1, T.shape[1]
    for j in range(first, size):
        old, lead = real(T[j, j]), row[j]
        scale = unit(larger(old, magnitude(lead)))
        a, b = old * scale, lead * scale
        new = sqrt(a * a + abs2(b))
        inverse = where(new == 0.0, 0.0, 1.0 / new)
        cos, sin = where(new == 0.0, 1.0, a * inverse), b * inverse
        T[j, j] = new / scale
        for k in range(j + 1, width):
            upper, lower = T[j, k], row[k]
            T[j, k] = cos * upper + conj(sin) * lower
            row[k] = cos * lower - sin * upper
    for k in range(size, width):
        T[size, k] = hypot(T[size, k], row[k])


def substitute(R: Matrix, c: Matrix, z: Matrix) -> None:
    """Row t of z solves Rz = column t of c."""
    count, p = z.shape
    for i in range(p - 1, -1, -1):
        inverse = 1.0 / real(R[i, i])
        for t in range(count):
            total = c[i, t]
            for j in range(p - 1, i, -1):
                total = less(total, R[i, j], z[t, j])
            z[t, i] = total * inverse


def divide(F: Matrix, R: Matrix) -> None:
    """F becomes FR⁻¹."""
    rows, p = F.shape
    for j in range(p):
        inverse = 1.0 / real(R[j, j])
        for i in range(rows):
            F[i, j] = entry = F[i, j] * inverse
            for k in range(j + 1, p):
                F[i, k] = less(F[i, k], entry, R[j, k])


def invert(R: Matrix, F: Matrix) -> None:
    """F = R⁻¹, from FR = I: that is the inverse whose product with Rβ is accurate."""
    p = F.shape[0]
    set_diagonal(F, 0.0)
    # F first holds R over its diagonal: one column's size over another's can leave the range.
    for k in range(p):
        F[k, k] = inverse = 1.0 / real(R[k, k])
        for i in range(k):
            F[i, k] = R[i, k] * inverse
    for i in range(p):
        inverse = -1.0 * real(F[i, i])
        for k in range(i + 1, p):
            F[i, k] = F[i, k] * inverse
        for j in range(i + 1, p):
            entry = F[i, j]
            for k in range(j + 1, p):
                F[i, k] = less(F[i, k], entry, F[j, k])


def cholesky(R: Matrix) -> None:
    """A Hermitian matrix becomes the R of its RᴴR. It has NaN or zeros unless that is definite."""
    p = R.shape[0]
    for j in range(p):
        R[j, j] = pivot = sqrt(real(R[j, j]))
        inverse = 1.0 / pivot
        for k in range(j + 1, p):
            R[j, k], R[k, j] = R[j, k] * inverse, full(pivot, 0.0)
        for i in range(j + 1, p):
            entry = conj(R[j, i])
            for k in range(i, p):
                R[i, k] = less(R[i, k], entry, R[j, k])


def inflation(F: Matrix, sizes: Matrix) -> Real:
    """The sum of the variance inflation factors of columns of those sizes: about κ²."""
    p, total = F.shape[0], full(sizes[0], 0.0)
    for i in range(p):
        row = full(total, 0.0)
        for k in range(i, p):
            row = row + abs2(F[i, k] * sizes[i])
        total = total + row
    return total


def subtract_fit(R: Matrix, coef: Matrix, t: int, c: Matrix, result: Matrix, column: int) -> None:
    """A column of the result becomes column t of c, less R times row t of coef."""
    p = coef.shape[1]
    for i in range(p):
        total = c[i, t]
        for j in range(i, p):
            total = less(total, R[i, j], coef[t, j])
        result[i, column] = total


def add_prior(
    R: Matrix, c: Matrix, root: Matrix, flat: Matrix, diagonal: bool, P: Matrix, row: Matrix
) -> None:
    """P becomes the triangle of z, where β = root z and z is standard normal unless flat.

    That is the triangle of the rows [R root, c], stacked on a unit row for each proper z.
    """
    p, count = root.shape[0], c.shape[1]
    set_diagonal(P, 0.0)
    for j in range(p):
        P[j, j] = 1.0 - flat[j]
    for t in range(count):
        P[p, p + t] = c[p, t]
    for i in range(p):
        first = i if diagonal else 0
        for j in range(first, p):
            total = full(R[i, i], 0.0)
            for m in range(j if diagonal else i, j + 1 if diagonal else p):
                total = total + R[i, m] * root[m, j]
            row[j] = total
        for t in range(count):
            row[p + t] = c[i, t]
        rotate_in(P, row, first)


def basis_sizes(sizes: Matrix, root: Matrix, result: Matrix, work: Matrix) -> None:
    """The size that each column of R root would have if nothing in it cancelled."""
    p = root.shape[0]
    for j in range(p):
        for i in range(p):
            work[i, 0] = root[i, j] * sizes[i]
        result[j] = length(work, 0, p)


def from_basis(root: Matrix, diagonal: bool, Z: Matrix, result: Matrix, by_rows: bool) -> None:
    """result = root Z, or with `by_rows`, root times each row of Z."""
    p = root.shape[0]
    for t in range(Z.shape[0]):
        for i in range(p):
            total = full(root[i, i], 0.0)
            for m in range(i if diagonal else 0, i + 1 if diagonal else p):
                total = total + root[i, m] * (Z[t, m] if by_rows else Z[m, t])
            result[t if by_rows else i, i if by_rows else t] = total


def log_determinant(R: Matrix, p: int) -> Real:
    """Of RᴴR."""
    total = log(real(R[0, 0]))
    for j in range(1, p):
        total = total + log(real(R[j, j]))
    return total + total


def remove_constant(T: Matrix, spread: Matrix, centre: Matrix, work: Matrix) -> None:
    """From the triangle of [X 1 y], find each response's mean and its norm about that mean.

    Row p then takes the place of the last row, as if the column of ones had not been there.
    """
    p = T.shape[0] - 2
    inverse = 1.0 / length(T, p, p + 1)
    for t in range(spread.shape[0]):
        k, along = p + 1 + t, full(T[0, 0], 0.0)
        for i in range(p + 1):
            along = along + conj(T[i, p] * inverse) * T[i, k]
        for i in range(p + 2):
            work[i, 0] = less(T[i, k], along, T[i, p] * inverse)
        size = length(work, 0, p + 2)
        spread[t, 0] = where(size < magnitude(along) * (16 * epsilon(size)), 0.0, size)
        centre[t, 0] = along * inverse
        T[p, k] = hypot(T[p, k], T[p + 1, k])
