"""Calls on tensors: nothing that an earlier call has shown may be taken for granted."""

import numpy as np
import pytest

import clique_client as clique
import harness
import reference

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def ranks():
    with harness.Ranks(2) as started:
        yield started


def tensor(rank, count, round):
    import torch

    return torch.from_numpy(reference.data(rank, count, round=round))


def test_every_call_is_right_on_new_tensors(ranks):
    def rank(comm):
        me = comm.rank
        for count in (6, 60_000):
            for round in range(3):
                inputs = [reference.data(peer, count, round=round) for peer in range(2)]
                total, joined = reference.reduce(inputs), np.concatenate(inputs)
                crossed = np.concatenate([np.split(each, 2)[me] for each in inputs])
                x, whole = tensor(me, count, round), tensor(7, 2 * count, round)
                own = whole[me * count :][:count].copy_(x)
                results = [
                    (comm.all_reduce(x.clone()), total),
                    (comm.all_reduce(x, out=x * 0), total),
                    (comm.reduce(x.clone(), root=1), total if me == 1 else None),
                    (comm.broadcast(x.clone(), 1), inputs[1]),
                    (comm.all_gather(x), joined),
                    (comm.all_gather(x, out=whole * 0), joined),
                    (comm.all_gather(own, out=whole), joined),
                    (comm.reduce_scatter(x), np.split(total, 2)[me]),
                    (comm.all_to_all(x), crossed),
                    (comm.all_to_all(same := x.clone(), out=same), crossed),
                    (comm.gather(x, 1), joined if me == 1 else None),
                    (comm.scatter(x), np.split(inputs[0], 2)[me]),
                    (comm.scatter(None if me else x, out=x[::2] * 0), np.split(inputs[0], 2)[me]),
                ]
                for index, (result, want) in enumerate(results):
                    if want is None:
                        assert result is None
                    else:
                        reference.assert_same_bits(result.numpy(), want, f"call {index}")

    ranks.run(rank)


def test_what_is_refused_the_first_time_is_refused_later_too(ranks):
    def rank(comm):
        import torch

        block = torch.ones(9)
        comm.all_reduce(block[:4], out=block[4:8])
        with pytest.raises(ValueError, match="overlaps x"):
            comm.all_reduce(block[:4], out=block[1:5])
        comm.broadcast(block, 1)
        with pytest.raises(TypeError, match="root"):
            comm.broadcast(block, True)
        with pytest.raises(ValueError, match="stream="):
            comm.broadcast(block, 1, stream=0)
        numbers = comm.all_reduce(torch.ones(2, dtype=torch.complex64))
        with pytest.raises(ValueError, match="conjugate"):
            comm.all_reduce(numbers.conj())
        comm.all_reduce(block)
        with pytest.raises(TypeError, match="sparse"):
            comm.all_reduce(block.to_sparse())
        strided = torch.ones(18)
        comm.all_reduce(strided[::2], async_op=True).wait()
        return strided.tolist()

    assert ranks.run(rank) == [[2, 1] * 9] * 2


def test_calls_made_before_that_differ_are_a_mismatch(ranks):
    def rank(comm):
        tensors = [comm.all_reduce(tensor(comm.rank, count, 0)) for count in (3, 4)]
        with pytest.raises(clique.MismatchError, match="4 x float32"):
            comm.all_reduce(tensors[comm.rank])

    ranks.run(rank)


def test_every_argument_counts_at_every_call_whatever_its_type(ranks):
    def rank(comm):
        import torch

        me, kinds = comm.rank, (torch.tensor, np.array, lambda value: value)
        for given in kinds * 2:
            for root in (0, 1):
                x = torch.full((2,), float(me + 1))
                assert comm.broadcast(x.clone(), given(root)).tolist() == [root + 1] * 2
                assert comm.scatter(x, given(root)).tolist() == [root + 1]
                assert (comm.gather(x, given(root)) is None) == (me != root)
                assert comm.reduce(y := x.clone(), root=given(root)) is (y if me == root else None)
            for table in ([[2, 2], [2, 2]], [[1, 3], [3, 1]], [[3, 1], [1, 3]]):
                inputs = [np.arange(4.0) + 10 * peer for peer in range(2)]
                x, row = torch.from_numpy(inputs[me]), given(table[me])
                parts = [np.split(inputs[p], table[p][:1])[me] for p in range(2)]
                got = comm.all_to_all(x, send_counts=row, recv_counts=given(table[me]))
                assert got.tolist() == np.concatenate(parts).tolist()
                got = comm.reduce_scatter(x, counts=given(table[0]))
                assert got.tolist() == np.split(sum(inputs), table[0][:1])[me].tolist()
            for op, want in [("sum", 3), ("max", 2), ("min", 1)]:
                assert comm.all_reduce(torch.tensor([me + 1]), op).item() == want

    ranks.run(rank)


def test_tensor_whose_storage_has_shrunk_is_refused(ranks):
    def rank(comm):
        import torch

        for nbytes in (0, 64):
            view = torch.ones(1 << 20)[4:]
            comm.all_reduce(view), comm.all_reduce(view)
            view.untyped_storage().resize_(nbytes)
            with pytest.raises(TypeError, match="freed or shrunk"):
                comm.all_reduce(view)

    ranks.run(rank)
