"""Every kind of host array, and the arithmetic on their layouts."""

import array
import ctypes
import importlib.util
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clique_client as clique
from clique_client import _arrays
from clique_client._arrays import View
from harness import run
from reference import BFLOAT16, REDUCTIONS, assert_same_bits, data, expected


class OnlyDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self.inner.__dlpack__()


class Subclass(np.ndarray):
    pass


KINDS = {
    "subclass": ("float32", lambda x: x.view(Subclass), np.asarray),
    "bytearray": ("uint8", bytearray, lambda x: np.frombuffer(x, "uint8")),
    "array": ("int64", lambda x: array.array("q", x), np.asarray),
    "ctypes": ("float64", lambda x: (ctypes.c_double * x.size)(*x), np.asarray),
    "strided memoryview": ("int16", lambda x: memoryview(np.repeat(x, 2))[::2], np.asarray),
    "dlpack": ("complex64", OnlyDLPack, lambda x: x.inner),
    "strided dlpack": ("bool", lambda x: OnlyDLPack(np.repeat(x, 3)[::3]), lambda x: x.inner),
    "old dlpack": ("float16", OldDLPack, lambda x: x.inner),
}


def test_result_is_the_array_that_was_given():
    def member(comm):
        for kind, (dtype, wrap, unwrap) in KINDS.items():
            want = expected(2, 33, dtype)
            x, out = (wrap(data(comm.rank, 33, dtype, round)) for round in (0, 1))
            assert comm.all_reduce(x, out=out, async_op=True).wait() is out
            assert_same_bits(unwrap(x), data(comm.rank, 33, dtype), kind)
            assert_same_bits(unwrap(out), want, kind)
            assert comm.all_reduce(x) is x
            assert_same_bits(unwrap(x), want, kind)
        return comm.all_reduce(np.array(comm.rank + 0.25))

    assert run(2, member) == [1.5, 1.5]


def test_torch_tensors_of_every_type_pair_with_numpy_arrays():
    torch = pytest.importorskip("torch")
    cases = list(itertools.product(dict.fromkeys(t for t, _ in REDUCTIONS), range(3)))
    name = clique.unique_id()

    def member(rank):
        with clique.init(name, rank=rank, size=2, timeout=30) as comm:
            for round, (dtype, form) in enumerate(cases):
                x = data(rank, 12, dtype, round).reshape(3, 4)
                if rank == 0:
                    raw = torch.from_numpy(x.view(np.uint8))
                    tensor = raw.view(getattr(torch, dtype.name))
                    given = [tensor, tensor.T, OnlyDLPack(tensor)][form]
                else:
                    given = x.T if form == 1 else x
                assert comm.all_reduce(given) is given
                assert_same_bits(x.ravel(), expected(2, 12, dtype, round), (dtype, form))
            return comm.all_reduce(torch.nn.Parameter(torch.tensor(rank + 1.0))).item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [3, 3]


def test_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    refused = [
        (TypeError, torch.eye(2).to_sparse()),
        (TypeError, torch.ones(2, device="meta")),
        (TypeError, torch.ones(2).to(torch.float8_e4m3fn)),
        (ValueError, torch.ones(2, dtype=torch.complex64).conj()),
        (ValueError, torch.ones(1).expand(3)),
        (TypeError, OnlyDLPack(torch.ones(2, requires_grad=True))),
    ]
    with clique.init(rank=0, size=1) as comm:
        for kind, tensor in refused:
            with pytest.raises(kind):
                comm.all_reduce(tensor)
        assert comm.all_reduce(torch.empty(0, 3)).shape == (0, 3)


def test_what_is_no_writable_array_is_refused():
    frozen = data(0, 3)
    frozen.flags.writeable = False
    with clique.init(rank=0, size=1) as comm:
        for x in ([1.0], 1.0, None, "text", OldDLPack(frozen)):
            with pytest.raises(TypeError):
                comm.all_reduce(x)
        for x in (np.float32(1), OnlyDLPack(frozen)):
            with pytest.raises(ValueError, match="read-only"):
                comm.all_reduce(x)
        with pytest.raises(TypeError, match="out has type float64"):
            comm.all_reduce(frozen, out=np.empty(3))


@st.composite
def views(draw):
    shape = tuple(draw(st.lists(st.integers(0, 4), max_size=3)))
    dtype = np.dtype(draw(st.sampled_from(["uint8", "float16", "float32", "complex128"])))
    unit = draw(st.sampled_from([1, dtype.itemsize]))
    strides = tuple(unit * draw(st.integers(-9, 9)) for _ in shape)
    return View(None, 4096 + draw(st.integers(0, 40)), shape, strides, dtype)


def bytes_of(view):
    """The address of each byte, in logical order."""
    strides = view.numpy().strides
    return [
        view.address + int(np.dot(index, strides)) + byte
        for index in np.ndindex(view.shape)
        for byte in range(view.dtype.itemsize)
    ]


@settings(max_examples=200)
@given(views())
def test_axes_visit_the_bytes_in_order(view):
    lengths, strides = zip(*view.axes(), strict=True)
    visited = [view.address + np.dot(index, strides) for index in np.ndindex(lengths)]
    assert visited == bytes_of(view)


@settings(max_examples=300)
@given(views())
def test_self_overlap_is_exact(view):
    assert view.overlaps_itself() == (len(set(bytes_of(view))) < view.nbytes)


@settings(max_examples=200)
@given(views(), views())
def test_overlap_is_exact(first, second):
    assert first.overlaps(second) == bool(set(bytes_of(first)) & set(bytes_of(second)))


@given(st.permutations(range(3)), st.tuples(*[st.slices(5)] * 3))
def test_view_of_any_slice_has_its_elements(order, slices):
    x = np.arange(125, dtype=np.uint32).reshape(5, 5, 5).transpose(order)[slices]
    for given_as in (x, OnlyDLPack(x), memoryview(x)):
        view = _arrays.view(given_as)
        assert_same_bits(view.numpy(), x)
        assert (view.strides is None) == x.flags.c_contiguous


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class IgnoresTheVersion(OnlyDLPack):
    """As JAX does."""

    def __dlpack__(self, **options):
        return self.inner.__dlpack__()


class FrozenForNumpy(OldDLPack):
    def __array__(self, *arguments, **options):
        return np.broadcast_to(self.inner, self.inner.shape)


def test_array_that_means_more_than_its_bytes_is_refused():
    with clique.init(rank=0, size=1) as comm:
        for x in (np.ma.masked_equal([1.0, -9.0], -9), np.ma.masked, np.ones(2).view(WithUnits)):
            for call in (comm.all_reduce, comm.all_gather, lambda x: comm.send(x, 0)):
                with pytest.raises(TypeError, match="means more than its elements"):
                    call(x)
        with pytest.raises(TypeError, match="means more"):
            comm.all_reduce(np.ones(2), out=np.ma.zeros(2))


@pytest.mark.parametrize("kind", ["jax", IgnoresTheVersion, FrozenForNumpy])
def test_immutable_array_is_read_and_never_written(kind):
    def member(comm):
        values = data(comm.rank, 6, BFLOAT16 if kind == "jax" else "float32")
        x = importlib.import_module("jax.numpy").array(values) if kind == "jax" else kind(values)
        with pytest.raises(TypeError, match="immutable"):
            comm.all_reduce(x)
        assert_same_bits(comm.all_reduce(x, out=values.copy()), expected(2, 6, values.dtype))

    if kind == "jax" and not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    run(2, member, env={"JAX_PLATFORMS": "cpu"})


def test_tensor_that_has_no_memory_of_its_own_is_refused():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **options):
            raise NotImplementedError

    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(9)[4:]
    freed = torch.ones(3, 1 << 18)
    views = [freed, freed[1], freed.T]
    freed.untyped_storage().resize_(0)
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (5,), strides=(1,), storage_offset=4)
    with clique.init(rank=0, size=1) as comm:
        for tensor in [fake, wrapper, torch._efficientzerotensor(9)[4:], *views] * 2:
            with pytest.raises(TypeError, match="memory"):
                comm.all_reduce(tensor)
        for transform in (torch.vmap, torch.func.functionalize):
            with pytest.raises(TypeError, match="memory"):
                transform(comm.all_reduce)(torch.ones(2, 3))


def test_scalar_keeps_its_type():
    def member(comm):
        for scalar in (np.datetime64(comm.rank, "D"), np.timedelta64(comm.rank, "s")):
            want = np.arange(2).astype(scalar.dtype)
            assert_same_bits(comm.all_gather(scalar), want)
        assert comm.all_gather(np.str_("ab"[comm.rank])).tolist() == ["a", "b"]
        return comm.all_gather(BFLOAT16.type(comm.rank)).dtype

    assert run(2, member) == [BFLOAT16] * 2


@pytest.mark.parametrize("align", [False, True])
def test_some_fields_of_a_record_leave_the_others_alone(align):
    record = np.dtype("i1,i1,i2,f8", align=align)

    def records(rank):
        return np.array([(rank, 10 + rank, 20 + rank + row, 30 + rank) for row in range(4)], record)

    def member(comm):
        me = comm.rank
        calls = [
            lambda x, some: comm.broadcast(x),
            lambda x, some: comm.broadcast(memoryview(x)),
            lambda x, some: comm.broadcast(x[::-1], async_op=True).wait(),
            lambda x, some: comm.recv(x, 0) if me else comm.send(x, 1),
            lambda x, some: comm.all_gather(records(0)[some][2 * me :][:2], out=x),
        ]
        for some in (["f0", "f2"], ["f1"], ["f2", "f3"]):
            for index, call in enumerate(calls):
                got, want = records(me), records(me)
                for field in some:
                    want[field] = records(0)[field]
                try:
                    call(got[some], some)
                except TypeError:  # NumPy cannot read every such buffer
                    assert index == 1
                else:
                    assert got.tolist() == want.tolist(), (some, index)

    run(2, member)
