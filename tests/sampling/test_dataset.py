"""Samples under `DataLoader`."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import latentcache as lc
from latentcache.sampling import dataset
from support import gather

FIELDS = {
    "z": lc.Window("latents", [-1, 0]),
    "a": lc.Window("action", range(2), normalize="zscore"),
    "goal": lc.Goal("latents", max_steps={0: 9, 2: 1}),
}


def passes(data, epochs=3, **options):
    loader = DataLoader(data, 16, collate_fn=data.collate, **options)
    found = []
    for epoch in range(epochs):
        data.set_epoch(epoch)
        found.append(torch.cat([batch["goal_offset"] for batch in loader]).tolist())
    return found


@pytest.mark.parametrize("collate", ["ours", "torch's"])
def test_a_loader_gives_the_batches_of_an_unshuffled_pass(collate, flat_cache):
    samples = flat_cache(30, 20).samples(FIELDS)
    data = samples.dataset(seed=4)

    batches = list(DataLoader(data, 16, collate_fn=data.collate if collate == "ours" else None))

    torch.testing.assert_close(batches, list(samples.batches(16, seed=4, shuffle=False)))


def test_items_are_numbered_by_episode_and_frame(flat_cache):
    data = flat_cache(4, 5).samples(FIELDS, training=False).dataset()

    [batch] = DataLoader(Subset(data, [3, 0]), 2, collate_fn=data.collate)

    assert [item["z"][1, 0] for item in data] == [1, 2, 1001, 1002, 1003]
    assert (data[-1]["frame"], batch["z"][:, 1, 0].tolist()) == (3, [1002, 1])


@pytest.mark.heavy
@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=["forked", "persistent", "spawned"],
)
def test_workers_change_no_draw_and_follow_the_curriculum(workers, flat_cache):
    samples = flat_cache(30, 20).samples(FIELDS)

    found = passes(samples.dataset(), **workers)

    assert found == passes(samples.dataset())
    assert found[0] != found[1] and [max(each) for each in found] == [9, 9, 1]


@pytest.mark.heavy
def test_without_set_epoch_draws_are_fresh_in_training_and_fixed_in_validation(flat_cache):
    sides = flat_cache(30, 20).split(val=[1])
    train, val = (side.samples({"goal": lc.Goal("latents")}).dataset() for side in sides)

    def goals(data):
        return next(iter(DataLoader(data, 99, num_workers=1)))["goal_offset"].tolist()

    assert goals(train) != goals(train)
    assert goals(val) == goals(val) == gather(val.samples, shuffle=False)["goal_offset"].tolist()


def test_a_curriculum_that_never_moves_is_pointed_out(flat_cache):
    data = flat_cache(30).samples(FIELDS).dataset()
    list(DataLoader(data, 16))

    with pytest.warns(lc.LatentCacheWarning, match="set_epoch"):
        list(DataLoader(data, 16))


def test_a_pickled_dataset_holds_no_rows(flat_cache):
    data = flat_cache(*[20_000] * 4).samples(FIELDS).dataset()

    sent = pickle.dumps(data)

    assert len(sent) < 5000
    torch.testing.assert_close(pickle.loads(sent)[70_000], data[70_000])


def test_no_draw_repeats_within_a_batch_a_repeated_epoch_or_another_rank(flat_cache, monkeypatch):
    samples = flat_cache(5000).samples({"goal": lc.Goal("latents")})
    drawn = []
    for rank in (0, 1):
        monkeypatch.setattr(dataset, "resolve_rank", lambda *_, rank=rank: (rank, 2))
        data = samples.dataset()
        drawn += data.__getitems__([5, 5, 5])
    for _ in range(2):
        data.set_epoch(3)
        drawn += data.__getitems__([5, 5])

    assert len({int(item["goal_offset"]) for item in drawn}) == 10


def test_validation_goals_ignore_the_epoch(flat_cache):
    data = flat_cache(30, 20).samples(FIELDS, training=False).dataset()

    first, second = passes(data, 2)

    assert first == second
