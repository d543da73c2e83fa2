import pytest

from tuner.search_db import KernelStore

NAME, OTHER = "0123456789abcdef" * 2, "f" * 32


def test_a_kernel_is_found_by_name(db):
    store = KernelStore(db)
    assert store.find(NAME) is None
    path = store.add(NAME, b"library")
    assert store.find(NAME) == path
    assert path.read_bytes().startswith(b"library")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"L" + b[1:], lambda b: b + b"\0"]
)
def test_a_damaged_kernel_is_not_found(db, damage):
    path = KernelStore(db).add(NAME, b"library")
    path.write_bytes(damage(path.read_bytes()))
    assert KernelStore(db).find(NAME) is None


def test_a_kernel_under_another_name_is_not_found(db):
    path = KernelStore(db).add(NAME, b"library")
    path.rename(path.with_stem(OTHER))
    assert KernelStore(db).find(OTHER) is None


def test_only_a_hash_is_a_name(db):
    store = KernelStore(db)
    outside = store.add("../outside", b"library")
    assert outside.exists()
    assert [store.find(name) for name in ("../outside", None, 7, f"{NAME}\n")] == [None] * 4


def test_the_cache_can_live_apart(db, tmp_path, monkeypatch):
    beside = KernelStore(db).add(NAME, b"old")
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    store = KernelStore(db)
    assert store.add(OTHER, b"new").parent == tmp_path / "cache"
    assert store.find(NAME) == beside
