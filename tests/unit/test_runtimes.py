"""What `docs/runtimes.md` promises, checked on every runtime."""

import ctypes
import mmap
import os
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import stand_in
from clique_client._runtime import cuda_driver
from clique_client._runtime.base import DeviceError
from clique_client._runtime.host import address_of
from clique_proto.layout import DType, Op
from harness import Ranks, caught, eventually
from reference import assert_same_bits, data

WORDS = 1000
BYTES = 4 * WORDS


class CudaProgram:
    """What a program does with a device and Clique does not. The stand-in has these itself."""

    def __init__(self):
        from clique_client._runtime.cuda import _call, cu

        self.call, self.cu = _call, cu

    def done(self, event):
        return not self.cu.cuEventQuery(event)[0]

    def copy_async(self, *arguments):
        self.call(self.cu.cuMemcpyAsync, *arguments)

    def begin_capture(self, stream):
        mode = self.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call(self.cu.cuStreamBeginCapture, stream, mode)

    def end_capture(self, stream):
        graph = self.call(self.cu.cuStreamEndCapture, stream)
        launchable = self.call(self.cu.cuGraphInstantiate, graph, 0)
        self.cu.cuGraphDestroy(graph)
        return launchable

    def replay(self, graph, stream):
        self.call(self.cu.cuGraphLaunch, graph, stream)

    def destroy_graph(self, graph):
        self.call(self.cu.cuGraphExecDestroy, graph)


class Bench(ExitStack):
    """Device 0 of a driver, selected, and things on it that last until the end of a test."""

    def __init__(self, kind):
        super().__init__()
        if kind == "stand-in":
            stand_in.install(0)
        self.driver = cuda_driver()
        self.runtime = self.driver.runtime(0)
        self.program = CudaProgram() if kind == "cuda" else self.runtime
        self.enter_context(self.runtime.selected())

    def owned(self, thing, release):
        self.callback(release, thing)
        return thing

    def stream(self):
        return self.owned(self.runtime.create_stream(), self.runtime.destroy_stream)

    def event(self):
        return self.owned(self.runtime.create_event(), self.runtime.destroy_event)

    def memory(self, nbytes=BYTES):
        return self.owned(self.runtime.allocate(nbytes), self.runtime.free)

    def pinned(self):
        address = self.runtime.allocate_pinned(BYTES)
        words = np.ctypeslib.as_array((ctypes.c_uint32 * WORDS).from_address(address))
        words[:] = 0
        return words

    def read(self, address, stream=0):
        words = np.zeros(WORDS, np.uint32)
        self.runtime.copy(words.ctypes.data, address, BYTES, stream)
        return words

    def put(self, value, memory, pinned, stream):
        """Queues a fill and a copy, after which `pinned` is all `value`."""
        self.runtime.fill(memory, value, WORDS, stream)
        self.program.copy_async(pinned.ctypes.data, memory, BYTES, stream)

    @contextmanager
    def holding(self, stream):
        """Nothing more runs on the stream until the block ends. A call that wrongly waits for the
        stream gets going again after 5 s, and the assertions behind it fail."""
        gate = self.pinned()
        self.put(0, self.memory(), gate, stream)  # a driver may load code at its first use
        self.runtime.synchronize_stream(stream)
        self.runtime.native().wait_for_any_bit(stream, gate.ctypes.data)
        timer = threading.Timer(5, gate.put, (0, 1))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            gate[0] = 1
            self.callback(self.runtime.synchronize)


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def processes(request):
    """Two of them, so that pytest's own never holds a context."""
    with Ranks(2, env={"CUDA_DEVICE_MAX_CONNECTIONS": "32"}) as ranks:
        yield request.param, ranks


def conformance(*, pair=False):
    """Makes a test of `check(bench, runtime)`. In a pair of processes it also gets its index, and
    a socket to the other."""

    def decorate(check):
        def test(processes):
            kind, ranks = processes
            with tempfile.TemporaryDirectory() as directory:
                name = pair and f"{directory}/pair.sock"
                ranks.start_raw(lambda index: perform(kind, check, index, name))
                ranks.results(seconds=60)

        return test

    return decorate


def perform(kind, check, index, name):
    if index and not name:
        return
    with Bench(kind) as bench:
        check(bench, bench.runtime, *((index, connect(bench, name, index)) if name else ()))


def connect(stack, name, index):
    end = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    end.settimeout(20)
    if index:
        eventually(lambda: end.connect_ex(name) == 0, 20)
        return end
    end.bind(name)
    end.listen()
    accepted = stack.enter_context(end.accept()[0])
    accepted.settimeout(20)
    return accepted


@conformance()
def test_devices_are_counted_and_each_has_one_runtime(bench, runtime):
    count = bench.driver.device_count()
    assert count >= 1 and runtime.multiprocessors >= 1
    assert bench.driver.runtime(0) is runtime
    assert bench.driver.current_device() == runtime.device == 0
    assert [type(caught(bench.driver.runtime, bad)) for bad in (-1, count)] == [ValueError] * 2


@conformance(pair=True)
def test_device_has_one_identity_in_every_process(bench, runtime, index, other):
    other.send(runtime.uuid)
    assert other.recv(100) == runtime.uuid and len(runtime.uuid) == 16


@conformance()
def test_any_thread_may_select_the_device_and_nest(bench, runtime):
    memory = bench.memory()

    def fill():
        with runtime.selected():
            with runtime.selected():
                runtime.fill(memory, 7, WORDS, 0)
            runtime.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(fill).result()
    assert (bench.read(memory) == 7).all()


@conformance()
def test_memory_is_aligned_and_running_out_leaves_the_device_usable(bench, runtime):
    assert type(caught(runtime.allocate, 1 << 60)) is DeviceError
    addresses = [bench.memory(nbytes) for nbytes in (0, 1, 257, 3 << 20)]
    assert len(set(addresses)) == 4 and not any(address % 256 for address in addresses)


@conformance()
def test_copies_go_in_each_direction_and_touch_nothing_else(bench, runtime):
    first, second, stream = bench.memory(), bench.memory(), bench.stream()
    values = data(0, BYTES, "uint8")
    runtime.fill(second, 0xA5A5A5A5, WORDS, stream)
    runtime.copy(first, values.ctypes.data, BYTES, stream)
    runtime.copy(second + 3, first + 1, 1001, stream)
    runtime.copy(second, first, 0, stream)
    want = np.full(BYTES, 0xA5, np.uint8)
    want[3:1004] = values[1:1002]
    assert_same_bits(bench.read(second).view(np.uint8), want)


@conformance()
def test_work_is_queued_without_waiting_and_runs_in_order(bench, runtime):
    stream, first, second = bench.stream(), bench.memory(), bench.memory()
    source, target = bench.pinned(), bench.pinned()
    source[:] = data(0, WORDS, "uint32")
    with bench.holding(stream):
        bench.program.copy_async(first, source.ctypes.data, BYTES, stream)
        runtime.fill(first + 4, 0xDEADBEEF, 2, stream)
        bench.program.copy_async(second, first, BYTES, stream)
        bench.program.copy_async(target.ctypes.data, second, BYTES, stream)
        assert not target.any()
    runtime.synchronize_stream(stream)
    assert target.tolist() == [source[0], 0xDEADBEEF, 0xDEADBEEF, *source[3:]]


@conformance()
def test_held_stream_does_not_hold_another(bench, runtime):
    held, free, event = bench.stream(), bench.stream(), bench.event()
    memory, seen = bench.memory(), bench.pinned()
    with bench.holding(held):
        runtime.record(event, held)
        bench.put(3, memory, seen, free)
        runtime.synchronize_stream(free)
        assert (seen == 3).all() and not bench.program.done(event)
    runtime.synchronize_stream(held)
    assert bench.program.done(event)


@conformance()
def test_stream_waits_for_the_record_that_was_latest_when_it_asked(bench, runtime):
    producer, consumer, idle = bench.stream(), bench.stream(), bench.stream()
    event, memory, seen = bench.event(), bench.memory(), bench.pinned()
    assert bench.program.done(event)
    runtime.wait(consumer, event)  # never recorded, so it holds nothing
    runtime.synchronize_stream(consumer)
    with bench.holding(producer):
        runtime.fill(memory, 5, WORDS, producer)
        runtime.record(event, producer)
        runtime.wait(consumer, event)
        runtime.record(event, idle)
        bench.program.copy_async(seen.ctypes.data, memory, BYTES, consumer)
        time.sleep(0.02)
        assert not seen.any()
    runtime.synchronize_stream(consumer)
    assert (seen == 5).all()


@conformance()
def test_device_waits_for_every_stream_even_a_destroyed_one(bench, runtime):
    memory, seen = bench.memory(), bench.pinned()
    for value, wait in enumerate([runtime.synchronize, runtime.drain], 1):
        stream = runtime.create_stream()
        with bench.holding(stream):
            bench.put(value, memory, seen, stream)
            runtime.destroy_stream(stream)
            assert not (seen == value).any()
        wait()
        assert (seen == value).all()


@conformance()
def test_device_reaches_host_memory_that_is_pinned_in_place(bench, runtime):
    host, memory = mmap.mmap(-1, 1 << 16), bench.memory()
    known_as = runtime.pin(address_of(host), len(host))
    runtime.fill(memory, 9, WORDS, 0)
    runtime.copy(known_as + 64, memory, BYTES, 0)
    runtime.unpin(address_of(host))
    assert np.frombuffer(host, np.uint32, WORDS + 17).tolist() == [0] * 16 + [9] * WORDS + [0]


@conformance()
def test_either_half_opens_a_gate(bench, runtime):
    waiter, opener, event, gates = bench.stream(), bench.stream(), bench.event(), bench.pinned()
    bench.callback(gates.fill, 1)
    for word in (0, 3):  # the low half of one gate, and the high half of the next
        runtime.native().wait_for_any_bit(waiter, gates.ctypes.data + word // 2 * 8)
        runtime.record(event, waiter)
        time.sleep(0.02)
        assert not bench.program.done(event)
        runtime.native().write_word(opener, gates.ctypes.data + 4 * word, 1 << 31)
        eventually(lambda: bench.program.done(event), 5)
    assert gates[:5].tolist() == [1 << 31, 0, 0, 1 << 31, 0]


@conformance()
def test_graph_runs_nothing_until_it_is_replayed_on_new_data(bench, runtime):
    stream, other, memory = bench.stream(), bench.stream(), bench.memory()
    source, target = bench.pinned(), bench.pinned()
    source[:] = 1
    bench.program.begin_capture(stream)
    bench.program.copy_async(memory, source.ctypes.data, BYTES, stream)
    runtime.fill(memory, 6, 1, stream)
    bench.program.copy_async(target.ctypes.data, memory, BYTES, stream)
    captures = runtime.capture(stream), runtime.capture(stream), runtime.capture(other)
    graph = bench.owned(bench.program.end_capture(stream), bench.program.destroy_graph)
    assert captures[0].id == captures[1].id and captures[2] is runtime.capture(stream) is None
    runtime.synchronize()
    assert not target.any()
    for round, on in enumerate([stream, other, stream]):
        source[:] = data(0, WORDS, "uint32", round)
        bench.program.replay(graph, on)
        runtime.synchronize_stream(on)
        assert target.tolist() == [6, *source[1:]]


@conformance()
def test_an_event_orders_a_replay_between_work_on_other_streams(bench, runtime):
    before, stream, after = bench.stream(), bench.stream(), bench.stream()
    event, memory, replayed, last = bench.event(), bench.memory(), bench.pinned(), bench.pinned()
    bench.program.begin_capture(stream)
    runtime.wait_in_replays(stream, event)
    bench.program.copy_async(replayed.ctypes.data, memory, BYTES, stream)
    record = runtime.record_in_replays(stream, event, None)
    runtime.fill(memory, 2, WORDS, stream)
    runtime.record_in_replays(stream, event, record)
    graph = bench.owned(bench.program.end_capture(stream), bench.program.destroy_graph)
    bench.program.replay(graph, stream)
    runtime.synchronize()
    with bench.holding(before):
        runtime.fill(memory, 1, WORDS, before)
        runtime.record(event, before)
        bench.program.replay(graph, stream)
        runtime.wait(after, event)
        bench.program.copy_async(last.ctypes.data, memory, BYTES, after)
        time.sleep(0.02)
        assert not last.any()
    runtime.synchronize_stream(after)
    assert (replayed == 1).all() and (last == 2).all()


@conformance()
def test_flag_rises_only_after_a_destroyed_graph_has_run(bench, runtime):
    stream, memory, seen, flag = bench.stream(), bench.memory(), bench.pinned(), bench.pinned()
    bench.program.begin_capture(stream)
    bench.put(8, memory, seen, stream)
    runtime.flag_when_destroyed(runtime.capture(stream), flag.ctypes.data)
    graph = bench.program.end_capture(stream)
    bench.program.replay(graph, stream)
    runtime.synchronize_stream(stream)
    seen[:] = 0
    with bench.holding(stream):
        bench.program.replay(graph, stream)
        bench.program.destroy_graph(graph)
        time.sleep(0.02)
        assert not flag[0] and not seen.any()
    runtime.synchronize_stream(stream)
    eventually(lambda: flag[0], 5)
    assert (seen == 8).all()


@conformance(pair=True)
def test_memory_shared_by_descriptor_outlives_its_makers_hold(bench, runtime, index, other):
    length = runtime.granularity()
    base = runtime.reserve(2 * length)
    bench.callback(runtime.unreserve, base, 2 * length)
    if index == 0:
        socket.send_fds(other, [b"."], [fd := runtime.allocate_shareable(length)])
    else:
        (fd,) = socket.recv_fds(other, 1, 1)[1]
    address = base + index * length
    runtime.map(address, length, fd)
    os.close(fd)
    runtime.fill(address + index * BYTES // 2, index + 1, WORDS // 2, 0)
    runtime.synchronize()
    other.send(b".")
    assert other.recv(1)
    if index == 1:
        assert other.recv(1) == b""  # the maker has unmapped it
    assert bench.read(address).tolist() == [1] * (WORDS // 2) + [2] * (WORDS // 2)
    runtime.unmap(address, length)
    other.close()


@conformance(pair=True)
def test_ordinary_memory_is_shared_by_handle(bench, runtime, index, other):
    if index == 1:
        message = other.recv(100)
        base = runtime.open_handle(message[8:])
        runtime.fill(base + int.from_bytes(message[:8]), 11, WORDS, 0)
        runtime.synchronize()
        runtime.close_handle(base)
        other.send(b".")
        return
    inside = bench.memory(4 << 20) + 4096
    base, nbytes, handle = runtime.export(inside)
    assert (base, nbytes) == (inside - 4096, 4 << 20) and len(handle) == 64
    other.send((inside - base).to_bytes(8) + handle)
    assert other.recv(1) and (bench.read(inside) == 11).all()


@conformance()
def test_address_that_comes_back_has_a_new_buffer_id(bench, runtime):
    ids = set()
    for _ in range(3):
        memory = runtime.allocate(4 << 20)
        assert runtime.buffer_id(memory + 100) == runtime.buffer_id(memory) != 0
        ids.add(runtime.buffer_id(memory))
        runtime.free(memory)
    ordinary = np.zeros(10)
    assert len(ids) == 3 and runtime.buffer_id(ordinary.ctypes.data) == 0
    assert runtime.export(ordinary.ctypes.data) is None


@conformance()
def test_kernels_are_loaded_once(bench, runtime):
    sums = runtime.kernels(DType.FLOAT32, Op.SUM)
    assert runtime.kernels(DType.FLOAT32, Op.SUM) is sums
    assert runtime.common_kernels() is runtime.common_kernels() is not sums
