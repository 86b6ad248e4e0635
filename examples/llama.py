"""Decode with a tensor-parallel Llama, whose layers end in the fused all-reduce and RMSNorm.

    clique run -n 3 examples/llama.py [--model NAME_OR_FOLDER] [--prompt TEXT]...
    clique run -n 3 --mps examples/llama.py --device cuda

Each rank keeps some of every layer's key-value heads and hidden units. On the GPU a decode step is
one CUDA graph. The greedy tokens are compared with those of the unsplit model, and the rate with
that of a separate all-reduce, addition and norm. It needs the `examples` extra, and downloads
Hugging Face's SmolLM2-135M-Instruct (270 MB, Apache 2.0) the first time, unless it is `--seeded`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

import clique_client as clique

# Given a rank's share of a layer's output, the residual, and the next norm's weight and epsilon.
Tail = Callable[[Tensor, Tensor, Tensor, float], Tensor]

PROMPTS = [
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that adds two numbers.",
]
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}


class Layer(NamedTuple):
    qkv: Tensor
    o: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    next_norm: Tensor
    cache: Tensor  # [keys and values, sequence, head, position, width]


class Shard:
    """One rank's part of the model, with a cache for `batch` sequences of `length` tokens."""

    def __init__(self, model: Any, rank: int, size: int, batch: int, length: int) -> None:
        config, body = model.config, model.model
        if size > config.num_key_value_heads:
            sys.exit(f"{config.num_key_value_heads} key-value heads are too few for {size} ranks")
        if config.attention_bias or config.mlp_bias:
            sys.exit("this example takes models without biases")

        def rows(weight: Tensor, groups: int = config.num_key_value_heads) -> Tensor:
            return weight.unflatten(0, (groups, -1)).tensor_split(size)[rank].flatten(0, 1)

        self.eps, self.width = config.rms_norm_eps, config.head_dim
        self.kv_heads = len(rows(torch.empty(config.num_key_value_heads)))
        self.embedding, self.head = body.embed_tokens.weight, model.lm_head.weight
        self.slots = torch.arange(length, device=model.device)
        self.cos, self.sin = (each[0] for each in body.rotary_emb(self.head, self.slots[None]))
        norms = [block.input_layernorm.weight for block in body.layers] + [body.norm.weight]
        self.first_norm, self.layers = norms[0], []
        units = partial(rows, groups=config.intermediate_size)
        for block, next_norm in zip(body.layers, norms[1:], strict=True):
            attention, mlp = block.self_attn, block.mlp
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            layer = Layer(
                torch.cat([rows(projection.weight) for projection in projections]),
                rows(attention.o_proj.weight.T).T.contiguous(),
                block.post_attention_layernorm.weight,
                torch.cat([units(mlp.gate_proj.weight), units(mlp.up_proj.weight)]),
                units(mlp.down_proj.weight.T).T.contiguous(),
                next_norm,
                self.head.new_zeros(2, batch, self.kv_heads, length, self.width),
            )
            self.layers.append(layer)

    def forward(self, tokens: Tensor, positions: Tensor, tail: Tail) -> Tensor:
        """The last hidden states of `[batch, count]` tokens, whose keys and values it caches."""
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        visible = self.slots <= positions[:, None, :, None]
        places = positions[:, None, :, None].expand(-1, self.kv_heads, -1, self.width)
        residual = F.embedding(tokens, self.embedding)
        x = F.rms_norm(residual, self.first_norm.shape, self.first_norm, self.eps)
        for layer in self.layers:
            heads = F.linear(x, layer.qkv).unflatten(2, (-1, self.width)).transpose(1, 2)
            qk, v = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
            low, high = qk.chunk(2, -1)
            qk = qk * cos + torch.cat([-high, low], -1) * sin
            q, k = qk[:, : -self.kv_heads], qk[:, -self.kv_heads :]
            keys, values = layer.cache[0].scatter_(2, places, k), layer.cache[1]
            values.scatter_(2, places, v)
            mixed = F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)
            x = F.linear(mixed.transpose(1, 2).flatten(2), layer.o)
            x = tail(x, residual, layer.mlp_norm, self.eps)
            gate, up = F.linear(x, layer.gate_up).chunk(2, -1)
            x = tail(F.linear(F.silu(gate) * up, layer.down), residual, layer.next_norm, self.eps)
        return x


class Decoder:
    """Greedy decoding of a batch. All its state is on the device, so a step can be a graph."""

    def __init__(self, shard: Shard, tail: Tail, prompts: list[Tensor]) -> None:
        self.shard, self.tail = shard, tail
        self.prompts = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
        self.ends = self.prompts.new_tensor([[len(prompt) - 1] for prompt in prompts])
        self.sequences = self.prompts.new_zeros(len(prompts), len(shard.slots))
        self.positions = self.ends.clone()
        self.step: Callable[[], None] = self._step
        if self.prompts.is_cuda:
            self._step()  # loads the kernels, which a capture cannot do
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._step()
            self.step = graph.replay

    def prefill(self) -> None:
        """A short prompt's padding is cached too, and overwritten before a token can see it."""
        count = self.prompts.shape[1]
        self.sequences[:, :count] = self.prompts
        self.positions.copy_(self.ends)
        everywhere = self.shard.slots[:count].expand_as(self.prompts)
        hidden = self.shard.forward(self.prompts, everywhere, self.tail)
        self._append(hidden.take_along_dim(self.ends[..., None], 1))

    def _step(self) -> None:
        tokens = self.sequences.gather(1, self.positions)
        self._append(self.shard.forward(tokens, self.positions, self.tail))

    def _append(self, hidden: Tensor) -> None:
        chosen = F.linear(hidden, self.shard.head).argmax(-1)
        self.sequences.scatter_(1, self.positions.add_(1), chosen)


def unfused(comm: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(residual.add_(comm.all_reduce(x)), weight.shape, weight, eps)


def generate(comm: Any, decoder: Decoder, count: int) -> tuple[Tensor, float]:
    """Each prompt's new tokens, and the tokens a second after the prefill."""
    decoder.prefill()
    decoder.positions.cpu()  # waits for the GPU
    comm.barrier()
    start = time.perf_counter()
    for _ in range(count - 1):
        decoder.step()
    sequences = decoder.sequences.cpu()
    rate = len(sequences) * (count - 1) / (time.perf_counter() - start)
    comm.synchronize()  # a GPU call may fail after it has returned
    return sequences.gather(1, decoder.ends.cpu() + 1 + torch.arange(count)), rate


def agreement(model: Any, prompts: list[Tensor], answers: Tensor) -> int:
    """How many of the tokens the unsplit model also chooses, given those before."""
    same = 0
    for prompt, answer in zip(prompts, answers.to(model.device), strict=True):
        logits = model(torch.cat([prompt, answer[:-1]])[None], logits_to_keep=len(answer)).logits
        same += int((logits[0].argmax(-1) == answer).sum())
    return same


def load(options: argparse.Namespace) -> tuple[Any, Any, list[Tensor]]:
    """The model, its tokenizer if it has one, and the prompts' tokens."""
    transformers.logging.disable_progress_bar()
    texts, dtype = options.prompt or PROMPTS, getattr(torch, options.dtype)
    if options.seeded:
        torch.manual_seed(0)
        with torch.device(options.device):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_SHAPE))
        tokenizer, prompts = None, [list(f"{text}\n".encode()) for text in texts]
    else:
        model = transformers.LlamaForCausalLM.from_pretrained(options.model, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        else:
            encoded = tokenizer(texts)
        prompts = encoded["input_ids"]
    model = model.to(options.device, dtype if options.seeded else None).eval()
    return model, tokenizer, [torch.tensor(prompt, device=model.device) for prompt in prompts]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any Llama")
    parser.add_argument("--seeded", action="store_true", help="random weights of SmolLM2's shape")
    parser.add_argument("--prompt", action="append", help="may be repeated")
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each prompt")
    parser.add_argument("--turns", type=int, default=3, help="timed runs of each form")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    if options.tokens < 2 or options.turns < 1:
        parser.error("it needs at least two tokens and one turn")
    return options


@torch.inference_mode()
def main() -> int:
    options = parse()
    with clique.init() as comm:
        if options.device == "cuda":
            torch.cuda.set_device(comm.rank % torch.cuda.device_count())
        model, tokenizer, prompts = load(options)
        length = max(map(len, prompts)) + options.tokens
        shard = Shard(model, comm.rank, comm.size, len(prompts), length)
        tails = {"fused": comm.all_reduce_norm, "unfused": partial(unfused, comm)}
        decoders = {name: Decoder(shard, tail, prompts) for name, tail in tails.items()}
        runs: dict[str, list[tuple[Tensor, float]]] = {name: [] for name in tails}
        for _ in range(options.turns):
            for name, decoder in decoders.items():
                runs[name].append(generate(comm, decoder, options.tokens))
    if comm.rank:
        return 0

    print(f"ranks: {comm.size}, device: {options.device}, {options.dtype}, batch: {len(prompts)}")
    for text, answer in zip(options.prompt or PROMPTS, runs["fused"][-1][0].tolist(), strict=True):
        said = tokenizer.decode(answer).split(tokenizer.eos_token)[0] if tokenizer else answer[:8]
        print(f"{text!r} -> {said!r}")
    differs = False
    for name, turns in runs.items():
        answers, rate = turns[-1][0], statistics.median(rate for _, rate in turns)
        same = agreement(model, prompts, answers)
        differs |= same < answers.numel()
        print(
            f"{name:>8}: {rate:,.1f} tokens a second; "
            f"{same} of {answers.numel()} tokens are the unsplit model's"
        )
    # In bfloat16 the split sums round differently, which can change a close choice.
    return int(differs and options.dtype == "float32")


if __name__ == "__main__":
    sys.exit(main())
