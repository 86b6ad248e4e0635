"""What a communicator holds for the GPU goes when the communicator does."""

import pytest

import harness
import lifetimes
import stand_in
from stand_in_tools import mine


@pytest.mark.parametrize("exportable", [True, False], ids=["in place", "staged"])
def test_nothing_waits_for_the_cycle_collector(exportable):
    def member(comm):
        lifetimes.check_nothing_stays(
            comm, lambda n: mine(comm, None, count=n, exportable=exportable)
        )

    with harness.Ranks(3) as ranks:
        ranks.start_raw(stand_in.install)
        ranks.results()
        ranks.run(member)
