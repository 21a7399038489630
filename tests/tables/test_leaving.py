"""Every way to serialize, copy, script, export or compile a model gets its current rows."""

import copy
import io
import pickle
import signal
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.insides import is_behind
from tests.twins import Twins

pytestmark = pytest.mark.filterwarnings("ignore", "error::leanstep.DenseCostWarning")

IDS = torch.arange(30).view(-1, 2)

KINDS = {
    "sparsified": lambda: leanstep.sparsify(nn.Embedding(30, 4)),
    "sparse=True": lambda: nn.Embedding(30, 4, sparse=True),
    "copied": lambda: copy.deepcopy(nn.Embedding(30, 4, sparse=True)),
    "bag": lambda: leanstep.sparsify(nn.EmbeddingBag(30, 4, padding_idx=3)),
    "collection": lambda: leanstep.nn.EmbeddingCollection({"a": (30, 2), "b": (30, 2)}),
    "sharded": lambda: leanstep.distributed.ShardedEmbedding(30, 4),
    "dynamic": lambda: leanstep.nn.DynamicEmbedding(4, seed=1),
}


def trained(kind):
    """Return a model with rows behind, and what it gives for every id."""
    torch.manual_seed(0)
    model = nn.Sequential(KINDS[kind](), nn.Linear(4, 2))
    opt = optim.AdamW(model.parameters(), lr=0.1)
    for ids in (IDS, *IDS.split(3)):
        opt.zero_grad()
        (loss := model(ids).square().sum()).backward()
        opt.step()
    assert is_behind(next(model.parameters()))
    with torch.no_grad():
        return model.eval(), model(IDS), loss


def through_a_file(save, load):
    def round_trip(value):
        save(value, file := io.BytesIO())
        return load(io.BytesIO(file.getvalue()))

    return round_trip


def through_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)
    dcp.load(blank := {k: torch.zeros_like(v) for k, v in state.items()}, checkpoint_id=path)
    return blank


def through_safetensors(state, path):
    safetensors.torch.save_file(state, path / "file")
    return safetensors.torch.load_file(path / "file")


STATE_DICTS = {
    "torch.save": lambda state, _: through_a_file(torch.save, torch.load)(state),
    "legacy": lambda state, path: (
        torch.save(state, path / "file", _use_new_zipfile_serialization=False)
        or torch.load(path / "file")
    ),
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "safetensors": through_safetensors,
    "distributed.checkpoint": through_dcp,
    "NumPy": lambda state, _: {k: torch.tensor(v.numpy()) for k, v in state.items()},
    "DLPack": lambda state, _: {k: torch.from_dlpack(v).clone() for k, v in state.items()},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", STATE_DICTS)
def test_a_state_dict_leaves_as_plain_current_tensors(way, kind, tmp_path):
    model, wanted, _ = trained(kind)
    state = STATE_DICTS[way](model.state_dict(), tmp_path)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    fresh = nn.Sequential(KINDS[kind](), nn.Linear(4, 2)).eval()
    fresh.load_state_dict(state)
    assert_close(fresh(IDS), wanted)


saved_script = through_a_file(torch.jit.save, torch.jit.load)
saved_program = through_a_file(torch.export.save, torch.export.load)


def as_onnx(model, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    if options["dynamo"]:
        content = torch.onnx.export(model, (IDS,), verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (IDS,), file := io.BytesIO(), **options)
        content = file.getvalue()
    session = onnxruntime.InferenceSession(content)
    name = session.get_inputs()[0].name
    return lambda ids: torch.from_numpy(session.run(None, {name: ids.numpy()})[0])


def functional(model):
    state = {name: param.detach() for name, param in model.named_parameters()}
    return lambda ids: torch.func.functional_call(model, state, (ids,))


def stacked(model):
    params, _ = torch.func.stack_module_state([model, model])
    call = torch.vmap(lambda own: torch.func.functional_call(model, own, (IDS,)))
    return lambda _: call(params)[1]


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_a_file(torch.save, lambda file: torch.load(file, weights_only=False)),
    "cast": lambda model: model.double().float().to("cpu"),
    "flush": lambda model: leanstep.flush(model) or model,
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
}
GRAPHS = {
    "script": lambda model: saved_script(torch.jit.script(model)),
    "trace": lambda model: saved_script(torch.jit.trace(model, IDS)),
    "freeze": lambda model: saved_script(torch.jit.freeze(torch.jit.script(model))),
    "export": lambda model: saved_program(torch.export.export(model, (IDS,))).module(),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True).module(),
    "decomposed": lambda model: torch.export.export(model, (IDS,)).run_decompositions().module(),
    "ONNX": lambda model: as_onnx(model, dynamo=True),
    "ONNX by tracing": lambda model: as_onnx(model, dynamo=False),
    "make_fx": lambda model: make_fx(model)(IDS),
    "symbolic_trace": torch.fx.symbolic_trace,
    "one graph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "functional_call": functional,
    "ensemble": stacked,
}


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((kind, way) for kind in KINDS for way in COPIES),
        *((kind, way) for kind in ("sparsified", "sparse=True") for way in GRAPHS),
        *(("bag", way) for way in ("script", "trace", "export", "one graph")),
        *(("collection", way) for way in ("export", "one graph", "functional_call")),
    ],
)
def test_a_model_leaves_with_current_rows(kind, way):
    torch.compiler.reset()
    model, wanted, _graph_of_the_last_step = trained(kind)
    assert_close((COPIES | GRAPHS)[way](model)(IDS).detach(), wanted)


def test_a_script_that_has_no_memory_to_save_raises_until_the_model_is_flushed():
    model, wanted, _ = trained("copied")  # No optimizer was told of this one's module.
    script = torch.jit.script(model)
    assert_close(script(IDS), wanted)
    with pytest.raises(RuntimeError):
        saved_script(script)
    leanstep.flush(model)
    assert_close(saved_script(script)(IDS), wanted)


def test_what_is_saved_loads_where_leanstep_cannot_be_imported(tmp_path):
    model, wanted, _ = trained("sparsified")
    torch.save([model, model.state_dict(keep_vars=True), model[0].weight.grad], tmp_path / "file")
    code = (
        "import sys, torch; sys.modules['leanstep'] = None\n"
        "model, _, _ = torch.load(sys.argv[1], weights_only=False)\n"
        "print(model(torch.arange(30).view(-1, 2)).sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "file"], text=True)
    assert float(printed) == pytest.approx(wanted.sum().item(), abs=1e-4)


def test_a_graph_from_before_the_parameter_became_a_table_still_reaches_it():
    twins = Twins()
    twins.ours = copy.deepcopy(twins.dense)
    seen = []
    twins.ours.weight.register_hook(lambda grad: seen.append(grad.sum().item()))
    losses = [module(IDS[:2]).sum() for module, _ in twins.sides]
    leanstep.sparsify(twins.ours)
    for loss in losses:
        loss.backward()
    assert_close(twins.ours.weight.grad, twins.dense.weight.grad)
    assert seen == [20]


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_a_signal_handler_and_a_thread_read_the_values_after_some_whole_step():
    table = leanstep.sparsify(nn.Embedding(2000, 8, dtype=torch.float64))
    nn.init.ones_(table.weight)
    opt = optim.AdamW(table.parameters(), lr=1.0, weight_decay=1e-3)  # Each step scales all alike.
    spreads, stop = [], threading.Event()

    def read(*_):
        weights = torch.tensor(table.state_dict()["weight"])
        spreads.append((weights.max() / weights.min()).item() - 1)

    def keep_reading():
        while not stop.wait(0.002):
            read()

    reader, before = threading.Thread(target=keep_reading), signal.signal(signal.SIGALRM, read)
    reader.start()
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("warnings.warn", lambda *_, **__: None)  # The reads are many sweeps.
            while len(spreads) < 150:
                opt.zero_grad()
                (0 * table(torch.randint(2000, (8,))).sum()).backward()
                opt.step()
            signal.setitimer(signal.ITIMER_REAL, 0)
            stop.set(), reader.join()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        stop.set()
    assert max(spreads) < 1e-12
