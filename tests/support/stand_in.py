"""A GPU without MPS, for the engine's bookkeeping: streams are threads, and memory is memfds.

It runs none of the CUDA sources, and so proves nothing about them.
"""

import ctypes
import functools
import mmap
import os
import resource
import struct
import sys
import threading
import time
import traceback
from ctypes import c_int, c_uint32, c_uint64
from types import SimpleNamespace

import numpy as np

import stand_in_kernels as kernels
from clique_client._core.process_state import Finalizer
from clique_client._runtime.base import Capability, DeviceError
from clique_client._runtime.host import address_of
from clique_kernels import _host, compiler
from clique_proto.layout import Op
from stand_in_streams import Streams

_HANDLE = struct.Struct("3Q40x")
_NOT_READY, _ANY_BIT, _WAIT, _WRITE_SHORT = 600, 2, 4, 2
_KINDS = {"Q": c_uint64, "I": c_uint32, "H": kernels.struct(bytes=ctypes.c_uint8 * _HANDLE.size)}
PIECE_BYTES = 16 * mmap.PAGESIZE


def _fatally(function, *arguments):
    """Streams and C callbacks have nobody to raise to."""
    try:
        return function(*arguments) or 0
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _store(kind, address, value):
    kind.from_address(address).value = value


def _pages(base, nbytes):
    return range(base // mmap.PAGESIZE, (base + nbytes) // mmap.PAGESIZE)


class Gpu(Streams):
    uuid = b"a stand-in's GPU"
    capabilities = Capability.GATES | Capability.DESCRIPTORS

    def __init__(self):
        super().__init__()
        self.opened = {}  # the lengths of peers' allocations, by address
        self.opens_handles = True
        self.may_open = threading.Event()
        self.may_open.set()
        self._pieces = {}  # descriptors, by address
        self._pages = {}  # the allocation that each is in
        self._owners = {}
        self._freed = {}  # addresses, by length
        self._freeing = threading.RLock()
        self._awaited = {}  # the last condition that each stream has waited for
        self._functions = {}
        self._callbacks = [
            ctypes.CFUNCTYPE(c_int, *map(_KINDS.get, kinds))(functools.partial(_fatally, function))
            for kinds, function in self._entry_points()
        ]
        table = [ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks]
        self._native = _host.Streams(struct.pack(f"{len(table) + 1}Q", *table, 0), DeviceError)
        self._native.count_markers_in(self.allocate_pinned(4 * 4096), 4096)
        self.synchronize_stream(0)  # or ranks that are threads would race to make it

    def _entry_points(self):
        """In the order of `gpu/device_api.h`. The one context, 0, is always current."""
        return [
            *[("Q", lambda _: 0)] * 4,
            ("QQ", lambda stream, out: _store(c_int, out, bool(self.capture(stream)))),
            ("QQ", lambda stream, out: _store(c_uint64, out, stream + 1)),
            ("QIQ", lambda out, _, address: _store(c_uint64, out, self.buffer_id(address))),
            ("QI", lambda out, _: _store(c_uint64, out, self.create_event())),
            ("Q", self.destroy_event),
            ("QQ", self.record),
            ("Q", lambda event: 0 if self.done(event) else _NOT_READY),
            ("QQ", self.wait),
            ("QQQ", self._launch_kernel),
            ("QQI", self.write_word),
            ("QQQI", functools.partial(self._wait_for_word, c_uint64)),
            ("QQII", functools.partial(self._wait_for_word, c_uint32)),
            ("QIQ", self._word_operations),
            ("QH", self._open_for_the_extension),
        ]

    def _word_operations(self, stream, count, operations):
        for kind, address, value, flags, *_ in (c_uint64 * 6 * count).from_address(operations):
            if kind == _WAIT:
                self._wait_for_word(c_uint64, stream, address, value, flags)
            else:
                word = c_uint32 if kind == _WRITE_SHORT else c_uint64
                self.launch(functools.partial(_store, word, address, value), stream)

    def _open_for_the_extension(self, out, handle):
        self.may_open.wait()
        try:
            return _store(c_uint64, out, self.open_handle(bytes(handle)))
        except DeviceError:
            return 1

    def native(self):
        return self._native

    @functools.cache  # noqa: B019
    def common_kernels(self):
        return self._load(compiler.COMMON, kernels.COMMON)

    @functools.cache  # noqa: B019
    def kernels(self, dtype, op):
        arithmetic = ("uint8", "or") if op is Op.NONE else (dtype.name.lower(), op.name.lower())
        move = (kernels.Moves, functools.partial(kernels.move, *arithmetic))
        return self._load(compiler.reduction(dtype, op), {"move": move})

    def _load(self, program, known):
        from clique_kernels.launch import Diverted

        numbers = {name: next(self._numbers) for name in program.kernels}
        self._functions |= {numbers[name]: kernel for name, kernel in known.items()}
        return Diverted(SimpleNamespace(functions=numbers), self._native.launch)

    def _launch_kernel(self, config, function, arguments):
        stream = c_uint64.from_address(config + 32).value
        kind, run = self._functions[function]
        call = kind.from_buffer_copy(kind.from_address(c_uint64.from_address(arguments).value))
        self.launch(lambda: _fatally(run, call), stream)

    def record(self, event, stream):
        if not self.capture(stream):  # a graph here has one stream, and so is in order
            super().record(event, stream)

    def wait(self, stream, event):
        if reached := self._events[event].reached:
            self._wait_until(stream, lambda: reached.done, reached.wait)

    def write_word(self, stream, address, value):
        self.launch(lambda: _store(c_uint32, address, value), stream)

    def _wait_for_word(self, kind, stream, address, value, flags):
        word = kind.from_address(address)
        test = (lambda: word.value & value) if flags == _ANY_BIT else (lambda: word.value >= value)
        self._wait_until(stream, test, lambda: time.sleep(2e-4))

    def _wait_until(self, stream, condition, pause):
        def wait():
            self._awaited[stream] = condition
            while not condition():
                pause()
            del self._awaited[stream]

        self.launch(wait, stream)

    def hold(self, stream):
        """In the place of a long kernel, which ends when the result is called."""
        ended = threading.Event()
        self._wait_until(stream, ended.is_set, ended.wait)
        return ended.set

    def waiting(self):
        return set(self._awaited)

    def stands_still(self, stream):
        return self._streams[stream].idle() or not self._awaited.get(stream, lambda: True)()

    def allocation(self, nbytes, exportable):
        """A freed address faults when touched, and is the next to be given out."""
        nbytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._freeing:
            freed = self._freed.setdefault(nbytes, [])
            base = freed.pop() if freed else self.reserve(nbytes)
        self.map(base, nbytes, fd := self.allocate_shareable(nbytes))
        handle = _HANDLE.pack(os.getpid(), fd, os.fstat(fd).st_ino) if exportable else None
        pages = _pages(base, nbytes)
        self._pages.update(dict.fromkeys(pages, (next(self._numbers), base, nbytes, handle)))

        def free():
            with self._freeing:
                for page in pages:
                    del self._pages[page]
                self.unmap(base, nbytes)
                os.close(fd)
                self._freed[nbytes].append(base)

        owner = (ctypes.c_uint8 * nbytes).from_address(base)
        Finalizer(owner, free)
        return owner

    def allocate(self, nbytes):
        owner = self.allocation(max(nbytes, 1), True)
        self._owners[ctypes.addressof(owner)] = owner
        return ctypes.addressof(owner)

    def free(self, address):
        del self._owners[address]

    def allocate_pinned(self, nbytes):
        self._owners[object()] = memory = mmap.mmap(-1, nbytes)
        return address_of(memory)

    def granularity(self):
        return mmap.PAGESIZE

    def map_piece(self, address):
        """Of an expandable segment, in the place of any that is there."""
        self.unmap_piece(address)
        self._pieces[address] = fd = self.allocate_shareable(PIECE_BYTES)
        self.map(address, PIECE_BYTES, fd)
        self._pages.update(
            dict.fromkeys(_pages(address, PIECE_BYTES), (next(self._numbers), address, 0, None))
        )

    def unmap_piece(self, address):
        if address in self._pieces:
            for page in _pages(address, PIECE_BYTES):
                del self._pages[page]
            self.unmap(address, PIECE_BYTES)
            os.close(self._pieces.pop(address))

    def piece_at(self, address):
        _, base, *_ = self._pages.get(address // mmap.PAGESIZE, (0, 0))
        return (base, PIECE_BYTES) if base in self._pieces else None

    def descriptor_of(self, piece):
        try:
            return os.dup(self._pieces[piece])
        except KeyError:
            raise DeviceError("nothing is mapped there") from None

    def buffer_id(self, address):
        return self._pages.get(address // mmap.PAGESIZE, (0,))[0]

    def export(self, address):
        _, *found = self._pages.get(address // mmap.PAGESIZE, (0, None))
        return found[-1] and tuple(found)

    def open_handle(self, data):
        pid, fd, inode = _HANDLE.unpack(data)
        path = f"/proc/{pid}/fd/{fd}"
        try:
            if pid == os.getpid() or not self.opens_handles or os.stat(path).st_ino != inode:
                raise DeviceError("the handle is not valid here")
            with open(path, "r+b", buffering=0) as memory:
                nbytes = os.fstat(memory.fileno()).st_size
                self.map(base := self.reserve(nbytes), nbytes, memory.fileno())
        except OSError as error:
            raise DeviceError("the handle's memory has gone") from error
        self.opened[base] = nbytes
        return base

    def close_handle(self, address):
        self.unmap(address, _fatally(self.opened.pop, address))


class Driver:
    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def runtime(self, device):
        if device:
            raise ValueError(f"there is no device {device}")
        return GPU

    def device_of(self, address):
        return 0


class Array:
    """`host` is the same memory, in no order with any stream."""

    def __init__(self, host, stream=None):
        self.host = host
        self.__cuda_array_interface__ = {**host.__array_interface__, "stream": stream}


def upload(values, stream=None, exportable=True):
    """In an allocation of its own, which is freed with the last view of it."""
    host = np.ndarray(values.shape, values.dtype, GPU.allocation(values.nbytes or 1, exportable))
    host[...] = values
    return Array(host, stream)


GPU = None
_installing = threading.Lock()


def install(rank):
    """For the rest of this process's life."""
    global GPU
    with _installing:
        if GPU is None:
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most), most))  # the usual limit
            sys.modules["cupy"] = SimpleNamespace()  # only `Kernels` itself would use it
            import clique_kernels.launch  # noqa: F401

            del sys.modules["cupy"]
            sys.modules["clique_client._runtime.cuda"] = SimpleNamespace(CudaDriver=Driver)
            GPU = Gpu()
            from clique_client._gpu import small_allocations

            small_allocations._BLOCK_BYTES = mmap.PAGESIZE  # here, none shares a block
