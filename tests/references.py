"""The lazy rules and the 8-bit formats in NumPy, written from their formulas, a row at a time."""

import numpy as np
import torch


def summed(indices, grad, row_shape):
    rows = {}
    for index, values in zip(indices.flat, grad.reshape(indices.size, *row_shape), strict=True):
        rows[int(index)] = rows.get(int(index), 0) + values
    return rows


def _adam(p, m, v, rows, lr, iteration, square, beta1=0.9, beta2=0.999, epsilon=1e-5):
    t, updates = iteration + 1, {}
    for row, g in rows.items():
        m[row] = beta1 * m[row] + (1 - beta1) * g
        v[row] = beta2 * v[row] + (1 - beta2) * square(g)
        correction = np.sqrt(1 - beta2**t) / (1 - beta1**t)
        updates[row] = correction * m[row] / (np.sqrt(v[row]) + epsilon)
        p[row] += lr * updates[row]
    return updates


def adam(p, m, v, grad, lr, iteration, output_grad=False, **options):
    updates = _adam(p, m, v, {...: grad}, lr, iteration, np.square, **options)
    return updates[...] if output_grad else None


def sparse_adam(
    p, m, v, indices, grad, lr, iteration, output_grad=False, square=np.square, **options
):
    updates = _adam(p, m, v, summed(indices, grad, p.shape[1:]), lr, iteration, square, **options)
    listed = np.array([updates[int(index)] for index in indices.flat])
    return listed.reshape(grad.shape) if output_grad else None


def row_wise_sparse_adam(*args, **options):
    return sparse_adam(*args, square=lambda g: np.mean(g**2), **options)


def smart_decay_sparse_adam(
    p, m, v, last_seen, indices, grad, lr, iteration, beta1=0.9, beta2=0.999, epsilon=1e-5
):
    t = iteration + 1
    for row, g in summed(indices, grad, p.shape[1:]).items():
        k = t - int(np.ravel(last_seen[row])[0])
        last_seen[row] = t
        missed = m[row] * sum(beta1**i for i in range(1, k))
        m[row] = beta1**k * m[row] + (1 - beta1) * g
        v[row] = beta2**k * v[row] + (1 - beta2) * g**2
        p[row] += lr * (m[row] + missed) / (np.sqrt(v[row]) + epsilon)


def _storm(p, m, total, rows, lr, momentum=10.0, beta=0.1):
    total += sum(np.sum(g**2) for g in rows.values())
    n = lr * (beta + total.item()) ** (-1 / 3)
    for row, g in rows.items():
        m[row] = g + (1 - momentum * n**2) * (m[row] - g)
        p[row] += n * m[row]


def storm(p, m, total, grad, lr, **options):
    _storm(p, m, total, {...: grad}, lr, **options)


def sparse_storm(p, m, total, grad, indices, lr, **options):
    _storm(p, m, total, summed(indices, grad, p.shape[1:]), lr, **options)


def row_wise_adagrad(p, total, indices, grad, lr, eps=1e-8):
    for row, g in summed(indices, grad, p.shape[1:]).items():
        total[row] += np.mean(g**2)
        p[row] -= lr * g / (np.sqrt(total[row]) + eps)


def ftrl(p, z, n, indices, grad, lr=0.1, beta=1.0, l1=0.0, l2=0.0):
    for row, g in summed(indices, grad, p.shape[1:]).items():
        z[row] += g - (np.sqrt(n[row] + g**2) - np.sqrt(n[row])) / lr * p[row]
        n[row] += g**2
        shrunk = (np.sign(z[row]) * l1 - z[row]) / ((beta + np.sqrt(n[row])) / lr + l2)
        p[row] = np.where(np.abs(z[row]) <= l1, 0.0, shrunk)


def byte_sizes(signed, fraction_bits):
    """List what each code without a sign stands for, relative to its row's scale."""
    exponent, fraction = np.divmod(np.arange(128 if signed else 256), 2**fraction_bits)
    fraction = fraction / 2**fraction_bits
    sizes = np.where(exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1))
    return np.append(sizes[:-1] / sizes[-2], np.inf)


def decode_bytes(codes, scales, signed, fraction_bits):
    sizes = byte_sizes(signed, fraction_bits)
    return np.concatenate([sizes, -sizes])[codes] * scales[:, None]


def as_sparse(ids, values, shape):
    """Make an uncoalesced sparse gradient as `nn.Embedding` does, with no check of its ids."""
    ids, values = ids.reshape(1, -1), values.reshape(ids.numel(), *shape[1:])
    return torch.sparse_coo_tensor(ids, values, shape, device=values.device, check_invariants=False)
