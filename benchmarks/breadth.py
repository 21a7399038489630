"""Every public way of training, on shapes that nothing was tuned to, and at ten times the size.

Each case is timed with a small table and batch, with ten times the rows, and with a batch that is
then a hundred times as large. Beside it stands the nearest thing in plain torch, if there is one.
`python -m benchmarks.breadth bag` runs the cases that have "bag" in their names.
"""

import copy
import functools
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import leanstep
from benchmarks.harness import machine, print_table, race
from leanstep import ops, optim

WIDTH = 24
SIZES = [(30_011, 70), (300_101, 70), (300_101, 7_001)]  # rows, and ids in a batch

Work = Callable[[], object]
#: Given the rows and the ids, returns our work, and torch's if it has any.
Case = Callable[[int, int], tuple[Work, Work | None]]
CASES: dict[str, Case] = {}


def case(name: str) -> Callable[[Case], Case]:
    return lambda function: CASES.setdefault(name, function)


def batches(rows: int, count: int) -> Callable[[], Tensor]:
    return functools.partial(next, itertools.cycle(torch.randint(rows, (16, count))))


def stepping(optimizer: Any, loss: Callable[[], Tensor], then: Work = tuple) -> Work:
    def step() -> None:
        optimizer.zero_grad()
        loss().square().sum().backward()
        then()
        optimizer.step()

    return step


def both(
    make: Callable[[int], nn.Module],
    call: Callable[[Any, Tensor], Tensor] = lambda table, ids: table(ids),
    ours: Callable[..., Any] = optim.AdamW,
    then: Callable[[Any], object] = lambda table: None,
    is_sparse: bool = True,
) -> Case:
    """A step beside the same one under `SparseAdam`, or under fused `AdamW` if torch needs that."""

    def build(rows: int, count: int) -> tuple[Work, Work]:
        draw, theirs = batches(rows, count), make(rows)
        table = leanstep.sparsify(copy.deepcopy(theirs), "*")
        peer = (
            torch.optim.SparseAdam
            if is_sparse
            else functools.partial(torch.optim.AdamW, fused=True)
        )
        return tuple(
            stepping(kind(t.parameters()), lambda t=t: call(t, draw()), functools.partial(then, t))
            for kind, t in ((ours, table), (peer, theirs))
        )

    return build


def plain(width: int = WIDTH, sparse: bool = True, **options: Any) -> Callable[[int], nn.Module]:
    return lambda rows: nn.Embedding(rows, width, sparse=sparse, **options)


def bags(mode: str, **options: Any) -> Callable[[int], nn.Module]:
    return lambda rows: nn.EmbeddingBag(rows, WIDTH, mode=mode, sparse=mode != "max", **options)


def by_sevens(table: nn.Module, ids: Tensor, **options: Any) -> Tensor:
    return table(ids, torch.arange(0, len(ids), 7), **options)


def accumulating(table: nn.Module, ids: Tensor) -> Tensor:
    for part in ids.chunk(8)[1:]:
        table(part).sum().backward()
    return table(ids.chunk(8)[0])


def weighted(table: nn.Module, ids: Tensor, learned: bool = False) -> Tensor:
    return by_sevens(table, ids, per_sample_weights=torch.rand(len(ids)).requires_grad_(learned))


CASES |= {
    "width 1": both(plain(1)),
    "width 3": both(plain(3)),
    "width 300": both(plain(300)),
    "int32 ids, 3-d": both(plain(), lambda table, ids: table(ids.int().view(-1, 1, 1))),
    "padding_idx": both(plain(padding_idx=0)),
    "max_norm": both(plain(max_norm=1.0)),
    "bfloat16": both(plain(dtype=torch.bfloat16)),
    "float64": both(plain(dtype=torch.float64)),
    "weight[ids]": both(plain(sparse=False), lambda t, ids: t.weight[ids], is_sparse=False),
    "gather": both(plain(), lambda table, ids: leanstep.gather(table.weight, ids)),
    "8 backward passes": both(plain(), accumulating),
    "bag, mean": both(bags("mean"), by_sevens),
    "bag, padded": both(bags("mean", padding_idx=0), by_sevens),
    "bag, weighted": both(bags("sum"), weighted),
    "bag, learned weights": both(bags("sum"), functools.partial(weighted, learned=True)),
    "bag, max": both(bags("max"), by_sevens, is_sparse=False),
    "our clipping": both(plain(), then=lambda t: optim.clip_grad_norm_(t.parameters(), 1.0)),
    "torch's clipping": both(
        plain(sparse=False),
        then=lambda table: nn.utils.clip_grad_norm_(table.parameters(), 1.0),
        is_sparse=False,
    ),
    "8-bit state": both(plain(), ours=functools.partial(optim.AdamW, state_bits=8)),
    "SGD with momentum": both(plain(), ours=functools.partial(optim.SGD, lr=0.01, momentum=0.9)),
    **{
        name: both(plain(), ours=functools.partial(getattr(optim, name), lr=0.001))
        for name in "Adagrad RMSprop Adadelta Ftrl Storm SmartDecayAdam RowWiseAdam".split()  # noqa: SIM905
    },
}


def trained(table: nn.Module, rows: int, count: int) -> tuple[Any, Work]:
    optimizer, draw = optim.AdamW(table.parameters()), batches(rows, count)
    (step := stepping(optimizer, lambda: table(draw())))()
    return optimizer, step


def dynamic(rows: int) -> Any:
    table = leanstep.nn.DynamicEmbedding(WIDTH)
    table.assign(torch.arange(rows), torch.randn(rows, WIDTH))
    return table


def dense_twin(rows: int) -> tuple[nn.Module, Any]:
    table = nn.Embedding(rows, WIDTH)
    optimizer = torch.optim.AdamW(table.parameters(), fused=True)
    stepping(optimizer, lambda: table(torch.tensor([0])))()
    return table, optimizer


@case("lookup in eval()")
def _(rows: int, count: int) -> tuple[Work, Work]:
    table, twin, draw = plain()(rows), plain()(rows), batches(rows, count)
    trained(table, rows, count)
    return tuple(torch.no_grad()(lambda t=t: t(draw())) for t in (table.eval(), twin.eval()))


@case("an edit of some rows")
def _(rows: int, count: int) -> tuple[Work, Work]:
    table, twin, draw = plain()(rows), plain()(rows), batches(rows, count)
    trained(table, rows, count)

    @torch.no_grad()
    def edit(weight: Tensor) -> None:
        ids = draw()
        weight[ids] = F.normalize(weight[ids])

    return tuple(functools.partial(edit, t.weight) for t in (table, twin))


@case("ops.sparse_adam")
def _(rows: int, count: int) -> tuple[Work, None]:
    tensors, draw, grad = (
        torch.rand(3, rows, WIDTH),
        batches(rows, count),
        torch.randn(count, WIDTH),
    )
    return lambda: ops.sparse_adam(*tensors, draw(), grad, -0.01, 0), None


@case("a collection with a sequence")
def _(rows: int, count: int) -> tuple[Work, Work]:
    features = {"item": "items", "seen": leanstep.nn.FeatureConfig("items", mode=None)}
    table = leanstep.nn.EmbeddingCollection({"items": (rows, WIDTH)}, features=features)
    twin, draw = plain()(rows), batches(rows, count // 7 * 7)

    def ours() -> Tensor:
        ids = draw().view(-1, 7)
        found = table({"item": ids[:, 0], "seen": ids[:, 1:]}, as_dict=True)
        return found["item"] + found["seen"].sum(1)

    def theirs() -> Tensor:
        ids = draw().view(-1, 7)
        return twin(ids[:, 0]) + twin(ids[:, 1:]).sum(1)

    peer = torch.optim.SparseAdam(twin.parameters())
    return stepping(optim.AdamW(table.parameters()), ours), stepping(peer, theirs)


def beside_sparse_adam(make: Callable[[int], nn.Module]) -> Case:
    return lambda rows, count: (trained(make(rows), rows, count)[1], both(plain())(rows, count)[1])


def offloaded(rows: int) -> nn.Module:
    folder = tempfile.TemporaryDirectory()
    model = leanstep.offload(nn.Sequential(plain()(rows)), "0", directory=folder.name)
    model.folder = folder
    return model


CASES["a dynamic table"] = beside_sparse_adam(dynamic)
CASES["an offloaded table"] = beside_sparse_adam(offloaded)
CASES["a sharded table, one rank"] = beside_sparse_adam(
    lambda rows: leanstep.distributed.ShardedEmbedding(rows, WIDTH)
)


@case("a traced step")
def _(rows: int, count: int) -> tuple[Work, Work]:
    table, draw = plain()(rows), batches(rows, count)
    optimizer = optim.AdamW(table.parameters())

    @leanstep.trace(symbolic=False)
    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()

    return lambda: step(draw()), both(plain())(rows, count)[1]


def on_dynamic(work: Callable[[Any, Tensor], object]) -> Case:
    def build(rows: int, count: int) -> tuple[Work, None]:
        trained(table := dynamic(rows), rows, count)
        ids = torch.randperm(rows)[:count]
        return lambda: work(table, ids), None

    return build


CASES |= {
    "dynamic: contains": on_dynamic(lambda table, ids: table.contains(ids)),
    "dynamic: sample": on_dynamic(lambda table, ids: table.sample(len(ids))),
    "dynamic: remove and assign": on_dynamic(
        lambda table, ids: (table.remove(ids), table.assign(ids, torch.ones(len(ids), WIDTH)))
    ),
    "dynamic: items, all rows": on_dynamic(lambda table, ids: list(table.items(4096))),
    "dynamic: state dict and back, all rows": on_dynamic(
        lambda table, ids: table.load_state_dict(table.state_dict())
    ),
    "hash_ids": lambda rows, count: (
        functools.partial(leanstep.nn.hash_ids, [f"item {i}" for i in range(count)]),
        None,
    ),
}


@case("optimizer's state dict and back, all rows")
def _(rows: int, count: int) -> tuple[Work, Work]:
    optimizers = trained(plain()(rows), rows, count)[0], dense_twin(rows)[1]
    return tuple(lambda o=o: o.load_state_dict(copy.deepcopy(o.state_dict())) for o in optimizers)


@case("ema.applied, all rows")
def _(rows: int, count: int) -> tuple[Work, None]:
    optimizer, step = trained(plain()(rows), rows, count)
    ema = optim.EMA(optimizer)

    def evaluate() -> None:
        step()
        with ema.applied():
            pass

    return evaluate, None


@case("a sum of an offloaded table, all rows")
def _(rows: int, count: int) -> tuple[Work, None]:
    trained(model := offloaded(rows), rows, count)
    return lambda: model[0].weight.detach().sum(), None


@case("a step and an incremental save")
def _(rows: int, count: int) -> tuple[Work, None]:
    optimizer, step = trained(table := plain()(rows), rows, count)
    folder = tempfile.TemporaryDirectory()
    return lambda: (step(), leanstep.save(folder.name, table, optimizer, incremental=True)), None


def measure(name: str) -> list[str]:
    cells = [name]
    for size in SIZES:
        ours, theirs = CASES[name](*size)
        contenders = {"ours": ours} | ({"torch": theirs} if theirs else {})
        times = race(contenders, rounds=3, seconds=0.05, warmup=16)
        ratio = f" ({times['torch'] / times['ours']:.1f}x)" if theirs else ""
        cells.append(f"{times['ours']:.3f}{ratio}")
    return cells


def main() -> None:
    print(machine())
    warnings.simplefilter("ignore", leanstep.DenseCostWarning)
    names = [name for name in CASES if all(word in name for word in sys.argv[1:])]
    header = ["case", *(f"{rows:,} rows, {count:,} ids" for rows, count in SIZES)]
    print_table(
        "Milliseconds, and how many times as long torch takes.", header, map(measure, names)
    )


if __name__ == "__main__":
    main()
