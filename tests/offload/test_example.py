import pytest

from tests.models import twins

pytestmark = twins.ONLY_OUR_WARNINGS


def test_the_offloaded_run_is_the_one_in_memory(tmp_path, capsys, monkeypatch):
    transformers = pytest.importorskip("transformers")
    import offload_ngrams as example

    name, letters = str(tmp_path / "tiny"), "abcdefghijklmnopqrstuvwxyzĠĊ"
    config = transformers.GPT2Config(vocab_size=29, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(name)
    vocabulary = {letter: i for i, letter in enumerate([*letters, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(name)
    monkeypatch.setattr(example, "PIECE_ROWS", 4000)
    batches = example.read_batches(name, example.HELD_OUT_BATCHES + 12)
    assert example.compare(name, batches, tmp_path, rows=15_000) < 1e-4
    printed = capsys.readouterr()
    offloaded, in_memory = printed.out.splitlines()
    before, after = (float(word.strip(".")) for word in offloaded.split()[-3::2])
    assert offloaded == in_memory
    assert after < before
    assert "hit_rate=" in printed.err
