"""LogFMT-10 in float64 NumPy, straight from its definition in docs/compression.md."""

import numpy as np

from reference import BFLOAT16


def from_bits(bits):
    return np.asarray(bits, np.uint16).view(BFLOAT16)


def _wide(bits):
    with np.errstate(invalid="ignore"):
        return from_bits(bits).astype(np.float64)


def _is_cast(meta, limit):
    amax, amin = (meta & 0x7FFF).T
    return (amin < amax) & (amax < 0x7F80) & (_wide(amax) < limit)


def _grid(meta):
    with np.errstate(divide="ignore"):
        hi, least = np.log2(_wide(meta & 0x7FFF)).T
    lo = np.maximum(least, hi - 32)
    return lo[:, None], (hi - lo)[:, None] / 510


def _places(cast):
    """Where each group starts, and where the last one ends."""
    return 4 * len(cast) + np.concatenate([[0], np.cumsum(np.where(cast, 160, 256))])


def encode(x, limit=np.inf):
    bits = np.ascontiguousarray(x).ravel().view(np.uint16)
    groups, tail = np.split(bits, [len(bits) // 128 * 128])
    groups = groups.reshape(-1, 128)
    magnitudes = groups & 0x7FFF
    amin = np.where(magnitudes > 0, magnitudes, 0x8000).min(1) & 0x7FFF
    meta = np.stack([magnitudes.max(1), amin], 1).astype("<u2")
    cast = _is_cast(meta, limit)

    lo, step = _grid(meta[cast])
    c = np.log2((1 + 2**step) / 2) / step
    with np.errstate(divide="ignore"):
        levels = (np.log2(_wide(magnitudes[cast])) - lo) / step + 2 - c
    codes = np.minimum(np.floor(np.maximum(levels, 0)), 511).astype(int).reshape(-1, 16, 1)
    fields = [(codes >> np.arange(9) & 1).reshape(-1, 144), (groups[cast] >> 15).reshape(-1, 16)]
    packets = iter(np.packbits(np.hstack(fields), 1, bitorder="little").reshape(-1, 160))
    parts = [next(packets) if flag else group for flag, group in zip(cast, groups, strict=True)]
    return np.frombuffer(b"".join(part.tobytes() for part in [meta, *parts, tail]), np.uint8)


def take_apart(wire, count, limit=np.inf):
    """The metadata, which groups are cast, their codes and signs, and all the other values."""
    meta = np.frombuffer(wire[: count // 128 * 4].tobytes(), "<u2").reshape(-1, 2)
    cast = _is_cast(meta, limit)
    places = _places(cast)
    assert len(wire) == places[-1] + count % 128 * 2
    in_packet = (places[:-1][cast, None] + np.arange(160)).astype(int)
    fields = np.unpackbits(wire[in_packet].reshape(-1, 20), 1, bitorder="little")
    codes = fields[:, :144].reshape(-1, 128, 9) @ (1 << np.arange(9))
    raw = np.delete(wire, in_packet)[meta.nbytes :].view("<u2")
    return meta, cast, codes, fields[:, 144:].reshape(-1, 128), raw


def decode(wire, count, limit=np.inf):
    meta, cast, codes, signs, raw = take_apart(wire, count, limit)
    lo, step = _grid(meta[cast])
    magnitudes = np.where(codes > 0, 2 ** (lo + (codes - 1) * step), 0)
    is_cast = np.concatenate([np.repeat(cast, 128), np.zeros(count % 128, bool)])
    values = np.empty(count)
    values[is_cast] = np.where(signs, -magnitudes, magnitudes).ravel()
    values[~is_cast] = _wide(raw)
    return values


def assert_agrees(wire, x, limit=np.inf):
    """As two implementations must: in all but a few codes, which differ by one."""
    *theirs, their_codes, their_signs, their_raw = take_apart(encode(x, limit), x.size, limit)
    *ours, codes, signs, raw = take_apart(wire, x.size, limit)
    for got, want in zip([*ours, signs, raw], [*theirs, their_signs, their_raw], strict=True):
        np.testing.assert_array_equal(got, want)
    assert np.abs(codes - their_codes).max(initial=0) <= 1
    assert (codes != their_codes).sum() <= -(-codes.size // 1000)


def assert_decodes(values, wire, limit=np.inf):
    want = decode(wire, len(values), limit)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, want, rtol=1e-5, atol=2.0**-149)
    np.testing.assert_array_equal(np.signbit(values), np.signbit(want))


def gaussian(count, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(count) * scale).astype(BFLOAT16)


def medley(count, seed=0):
    """Groups of every sort: at any scale, wide, narrow, constant, sparse and not finite."""
    random = np.random.default_rng(seed)
    groups = count // 128 + 1
    bits = gaussian((groups, 128), seed, 2.0 ** random.integers(-135, 125, (groups, 1)))
    bits, sort = bits.view(np.uint16), random.integers(0, 16, groups)
    noise = random.integers(0, 1 << 16, bits.shape, np.uint16)
    for index, other in enumerate(
        [
            noise,
            noise & 0xBFFF,
            noise & 0x807F,
            noise & 0x8000,
            noise & 0x800F | bits[:, :1] & 0x3FF0,
            noise & 0x8000 | bits[:, :1] & 0x7FFF,
            np.where(noise % 4, noise & 0x8000, bits),
            np.where(noise % 64, bits, noise & 0x8000 | 0x7F80),
            gaussian((groups, 128), seed, 0.35).view(np.uint16),
        ]
    ):
        bits[sort == index] = other[sort == index]
    return from_bits(bits.ravel()[:count])


def relative_error(got, want):
    want = want.astype(np.float64)
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
