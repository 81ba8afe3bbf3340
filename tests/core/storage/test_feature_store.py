import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qd4v
from qd4v_core.storage.feature_store import FeatureStore, stored_in

ENTRY = 4300  # bytes, a little more than each takes


def key(number):
    return f"{number:040x}"


def values(number):
    return {"map": torch.full((1000,), float(number))}


def fill(store, numbers):
    for number in numbers:
        store.put(key(number), values(number))
    return store


def kept(folder):
    return sorted(int(entry.name[:40], 16) for entry in stored_in(folder))


def test_the_entries_used_longest_ago_make_room(tmp_path):
    fill(FeatureStore(tmp_path, 4 * ENTRY), range(4))
    for number in range(4):
        os.utime(tmp_path / f"{key(number)}.safetensors", (number, number))
    assert FeatureStore(tmp_path, 4 * ENTRY).get(key(0))
    fill(FeatureStore(tmp_path, 4 * ENTRY), [4, 5])
    assert kept(tmp_path) == [0, 3, 4, 5]


def test_a_run_that_is_too_large_keeps_its_first_entries(tmp_path, caplog):
    fill(FeatureStore(tmp_path, 4 * ENTRY), range(9))
    assert (kept(tmp_path), caplog.text.count("is full")) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize("damage", ["empty", "cut", "changed", "another's", "text"])
def test_a_damaged_entry_is_not_read(tmp_path, caplog, damage):
    store = fill(FeatureStore(tmp_path, 1e6), [1, 2])
    path, other = sorted(tmp_path.iterdir())
    whole = path.read_bytes()
    ways = {"empty": b"", "cut": whole[:-8], "changed": whole[:-1] + b"\1", "text": b"{}" * 99}
    path.write_bytes(ways.get(damage, other.read_bytes()))
    assert store.get(key(1)) == {}
    assert "is damaged" in caplog.text
    assert fill(store, [1]).get(key(1))["map"][0] == 1


def test_runs_at_once_read_only_whole_entries_while_they_evict_each_others(tmp_path, caplog):
    def run(first):
        for number in range(first, first + 40):
            store = FeatureStore(tmp_path, 12 * ENTRY)
            if found := store.get(key(number % 20)):
                assert torch.equal(found["map"], values(number % 20)["map"])
            fill(store, [number % 20])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [0, 1, 7, 7]))
    assert 0 < len(kept(tmp_path)) <= 12 + 4
    assert "not being kept" not in caplog.text


def test_clearing_leaves_what_is_not_the_caches(tmp_path, monkeypatch, refused):
    monkeypatch.setenv("QD4V_CACHE", str(tmp_path))
    fill(FeatureStore.named(), range(3))
    (mine := tmp_path / "features" / "mine.safetensors").write_text("mine")
    assert qd4v.cache()["entries"] == 3
    assert (qd4v.cache(clear=True)["bytes"], list(mine.parent.iterdir())) == (0, [mine])
    monkeypatch.setenv("QD4V_CACHE_GB", "0")
    assert fill(FeatureStore.named(), [1]).get(key(1)) == {}
    monkeypatch.setenv("QD4V_CACHE_GB", "lots")
    assert "QD4V_CACHE_GB is 'lots'" in refused("cache")
