"""Programs that never mention Clique, on the host."""

import pytest

import torch_frameworks
from torch_ranks import needs_torch

pytestmark = needs_torch


@pytest.mark.parametrize("name", [*torch_frameworks.TORCHS_OWN, *torch_frameworks.OTHERS])
def test_unchanged_program_has_gloos_losses(name):
    assert "clique" not in (torch_frameworks.FOLDER / f"train_{name}.py").read_text().lower()
    torch_frameworks.check(name, "--replace", 1e-5)
