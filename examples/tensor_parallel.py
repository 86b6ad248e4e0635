"""Run distilgpt2 tensor-parallel on the CPU, exactly and with the LogFMT-10 codec.

    clique run -n 2 examples/tensor_parallel.py [--model NAME_OR_FOLDER] [--text FILE]

Each rank keeps some of every layer's attention heads and hidden units, so a layer needs two
all-reduces. The logits are compared with those of the whole model in one process. It needs the
`examples` extra, and downloads Hugging Face's distilgpt2 (350 MB, Apache 2.0) the first time.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import clique_client as clique

Reduce = Callable[[Tensor], Tensor]

# Of the logits' L2 norm. Sharding changes only the order of float32 additions.
TOLERANCE = 1e-5
TEXT = """\
The ferry leaves the island twice a day, once at dawn and once in the late afternoon. In winter \
the second crossing is often cancelled, and anyone who has missed the first must stay the night. \
There is one inn, with five rooms above the bar, and the woman who runs it also keeps the post \
office and reads the rain gauge. She says that she can tell from the sound of the wind whether the \
boat will sail, and that she has been wrong only three times in twenty years.

Most visitors come for the birds. In May the cliffs on the north side are so crowded that the rock \
can hardly be seen, and the noise carries to the harbour, two miles away. Students from the \
university count the nests every summer. They work in pairs, one with the telescope and one with \
the notebook, and in the evening they add up their numbers at the long table by the fire. If two \
teams disagree about a ledge, both of them go back the next morning and count it again."""


class Summed(nn.Module):
    """A projection of which this rank has some inputs. The ranks' outputs add up to the whole."""

    def __init__(self, whole: Any, inputs: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = whole.weight[inputs], whole.bias
        self.reduce: Reduce = lambda x: x

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(x @ self.weight) + self.bias


def keep_outputs(projection: Any, outputs: Tensor) -> None:
    projection.weight = nn.Parameter(projection.weight[:, outputs])
    projection.bias = nn.Parameter(projection.bias[outputs])
    projection.nf = len(outputs)


def shard(model: Any, rank: int, size: int) -> None:
    """Keep this rank's share of every block."""
    width, heads = model.config.n_embd, model.config.n_head
    if size > heads:
        sys.exit(f"the model has {heads} attention heads, which is too few for {size} ranks")
    own = torch.arange(width).view(heads, -1).tensor_split(size)[rank].flatten()
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        keep_outputs(attention.c_attn, torch.cat([own + part * width for part in range(3)]))
        attention.split_size, attention.num_heads = len(own), len(own) // attention.head_dim
        attention.c_proj = Summed(attention.c_proj, own)
        units = torch.arange(mlp.c_fc.nf).tensor_split(size)[rank]
        keep_outputs(mlp.c_fc, units)
        mlp.c_proj = Summed(mlp.c_proj, units)


def run(model: Any, tokens: Tensor, reduce: Reduce) -> Tensor:
    for module in model.modules():
        if isinstance(module, Summed):
            module.reduce = reduce
    return model(tokens[None]).logits[0]


def compare(name: str, logits: Tensor, whole: Tensor, tokens: Tensor) -> tuple[float, str]:
    # Adding a constant to a token's logits changes nothing, and GPT-2's have a large one.
    ours, theirs = (each - each.mean(1, keepdim=True) for each in (logits, whole))
    error = float((ours - theirs).norm() / theirs.norm())
    agreement = float((logits.argmax(1) == whole.argmax(1)).float().mean())
    perplexity = float(nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp())
    return error, (
        f"{name:>9}: logits' error {error:.1e}, top-1 agreement {agreement:.1%}, "
        f"perplexity {perplexity:.2f}"
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any model like GPT-2")
    parser.add_argument("--text", type=Path, help="a file to read, in place of the built-in text")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text() if options.text else TEXT
    tokens = torch.tensor(tokenizer.encode(text)[: model.config.n_positions])
    whole = model(tokens[None]).logits[0]

    with clique.init() as comm:
        shard(model, comm.rank, comm.size)
        sum_errors: dict[str | None, list[float]] = {None: [], "logfmt10": []}

        def in_bfloat16(codec: str | None, x: Tensor) -> Tensor:
            total = comm.all_reduce(x.bfloat16(), codec=codec).float()
            exact = comm.all_reduce(x)  # only to measure the error
            sum_errors[codec].append(float((total - exact).norm() / exact.norm()))
            return total

        error, line = compare("float32", run(model, tokens, comm.all_reduce), whole, tokens)
        lines = [f"ranks: {comm.size}, tokens: {len(tokens)}", line]
        for codec, errors in sum_errors.items():
            logits = run(model, tokens, partial(in_bfloat16, codec))
            _, line = compare(codec or "bfloat16", logits, whole, tokens)
            lines.append(f"{line}, a sum's error at most {max(errors):.2%}")
        lines.append(f"the codec cast {comm.stats()['codec_cast_share']:.1%} of the groups")
        if comm.rank == 0:
            print("\n".join(lines))
    return int(error > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
