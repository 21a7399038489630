"""Fine-tune a language model with an n-gram table ten times the memory that the process may use.

    python examples/offload_ngrams.py            # 2 GB of memory; 20 GB of weights and state
    python examples/offload_ngrams.py --compare  # a small table, offloaded and in memory

DistilGPT2 gets a table of hashed bigrams and trigrams, whose rows are added to its word vectors.
The table starts from safetensors files, as a pretrained one would, which the first run writes to
--directory (3.3 GB). It is trained with AdamW on WordNet's glosses, while GPT-2 stays frozen. The
data's notice is data/WORDNET-LICENSE.txt. This needs `transformers` and `tqdm`.
"""

import argparse
import lzma
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm
from wordnet import GLOSSES

import leanstep

WIDTH = 64
ROW_BYTES = 3 * WIDTH * 4  # The weights and AdamW's two moments, in float32.
PIECE_ROWS = 2**18
BATCH, LENGTH, HELD_OUT_BATCHES = 4, 64, 8


class WithNgrams(nn.Module):
    """A causal language model that also sees a row for the bigram and the trigram at each word."""

    def __init__(self, name: str, rows: int) -> None:
        super().__init__()
        self.base = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        self.ngrams = nn.Embedding(rows, WIDTH, device="meta")
        self.project = nn.Linear(WIDTH, self.base.config.hidden_size, bias=False)
        nn.init.zeros_(self.project.weight)  # So it starts as the pretrained model.

    def rows_for(self, tokens: Tensor) -> Tensor:
        last, before = (nn.functional.pad(tokens, (back, -back)) for back in (1, 2))
        bigrams = tokens * 1_000_003 + last * 998_244_353
        trigrams = bigrams + (before + 1) * 1_000_000_000_039
        return torch.stack([bigrams, trigrams], -1) % self.ngrams.num_embeddings

    def forward(self, tokens: Tensor) -> Tensor:
        added = self.project(self.ngrams(self.rows_for(tokens)).sum(-2))
        vectors = self.base.get_input_embeddings()(tokens) + added
        return self.base(inputs_embeds=vectors, labels=tokens, use_cache=False).loss


def write_table(folder: Path, rows: int) -> Path:
    """Write random rows in bfloat16, in pieces as the largest published tables are."""
    folder.mkdir(parents=True, exist_ok=True)
    starts = range(0, rows, PIECE_ROWS)
    files = [folder / f"ngrams-{piece:05}.safetensors" for piece in range(len(starts))]
    for piece, start in enumerate(tqdm(starts, "Writing the table", leave=False)):
        if not files[piece].exists():
            random = torch.Generator().manual_seed(piece)
            values = 0.02 * torch.randn(min(PIECE_ROWS, rows - start), WIDTH, generator=random)
            tensors = {f"ngrams.shard_{piece}.weight": values.bfloat16()}
            safetensors.torch.save_file(tensors, files[piece])
    return folder


def read_batches(name: str, count: int) -> Tensor:
    """Return `count` batches of tokens, from glosses in a random order."""
    with lzma.open(GLOSSES, "rt", encoding="utf-8") as file:
        glosses = [line.partition("\t")[2] for line in file]
    tokenizer, tokens = transformers.AutoTokenizer.from_pretrained(name), []
    for i in torch.randperm(len(glosses), generator=torch.Generator().manual_seed(0)).tolist():
        tokens += tokenizer.encode(glosses[i])
        if len(tokens) >= count * BATCH * LENGTH:
            return torch.tensor(tokens[: count * BATCH * LENGTH]).view(count, BATCH, LENGTH)
    sys.exit(f"The glosses fill only {len(tokens) // (BATCH * LENGTH)} batches. Lower --steps.")


@torch.no_grad()
def perplexity(model: WithNgrams, batches: Tensor) -> float:
    return torch.stack([model(batch) for batch in batches]).mean().exp().item()


def train(model: WithNgrams, batches: Tensor, *, offloaded: bool) -> None:
    """Train on all but the first few batches, and print the perplexity of those."""
    held_out, batches = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    groups = [{"params": [model.ngrams.weight], "lr": 0.03}, {"params": [model.project.weight]}]
    optimizer = leanstep.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    before = perplexity(model, held_out)
    bar = tqdm(batches, "Offloaded" if offloaded else "In memory", unit="step")
    for step, batch in enumerate(bar):
        if offloaded:  # The next batch's rows are read while this one is computed.
            leanstep.prefetch(model.ngrams, model.rows_for(batches[step + 1 : step + 2]))
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        cache = {"hit_rate": f"{leanstep.hit_rate(model):.0%}"} if offloaded else {}
        bar.set_postfix(loss=f"{loss.item():.2f}", **cache, refresh=False)
    after = perplexity(model, held_out)
    print(f"Held-out perplexity went from {before:.2f} to {after:.2f}.")


def run(name: str, batches: Tensor, rows: int, directory: Path, cache: int | None) -> WithNgrams:
    """Train a new model, whose table is offloaded with a `cache` of so many bytes, or in memory."""
    source = write_table(directory / f"table-of-{rows}", rows)
    model = WithNgrams(name, rows).eval()  # With no dropout, runs can be compared.
    if cache is None:
        pieces = [safetensors.torch.load_file(file) for file in sorted(source.iterdir())]
        parts = [part.float() for piece in pieces for part in piece.values()]
        model.ngrams.weight = nn.Parameter(torch.cat(parts))
        leanstep.sparsify(model)
    else:
        leanstep.offload(model, "ngrams", directory=directory / "rows", memory=cache, source=source)
    train(model, batches, offloaded=cache is not None)
    return model


def compare(name: str, batches: Tensor, directory: Path, rows: int = 50_000) -> float:
    """Return the largest difference between tables trained in memory and in a tenth of it."""
    offloaded = run(name, batches, rows, directory, cache=rows * ROW_BYTES // 10).ngrams
    in_memory = run(name, batches, rows, directory, cache=None).ngrams
    with torch.no_grad():
        parts = torch.arange(rows).split(1000)
        return max((offloaded(ids) - in_memory(ids)).abs().max().item() for ids in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--memory", type=float, default=2.0, help="in GB, for the whole process")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--directory", type=Path, default=Path("build/offload-ngrams"))
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    batches = read_batches(options.model, HELD_OUT_BATCHES + options.steps)
    if options.compare:
        difference = compare(options.model, batches, options.directory)
        print(f"The two tables differ by at most {difference:.1e}.")
        return
    memory = int(options.memory * 1e9)
    rows = -(-10 * memory // ROW_BYTES)
    print(f"The table has {rows:,} rows: {rows * ROW_BYTES / 1e9:.1f} GB with AdamW's state.")
    if sys.platform == "linux":  # Elsewhere, nothing holds the process to the limit.
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    run(options.model, batches, rows, options.directory, cache=memory // 32)
    if sys.platform == "linux":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"The process held at most {peak / 1e9:.2f} GB, and was allowed {memory / 1e9:g}.")


if __name__ == "__main__":
    main()
