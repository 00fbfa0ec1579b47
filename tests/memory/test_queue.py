from collections import deque

import numpy as np
import pytest
import safetensors.torch
import torch

from moco import FeatureBucket, Queue, measure_age


def keys_for(ids):
    return torch.as_tensor(ids).float()[:, None].repeat(1, 2)


@pytest.mark.parametrize(
    ("size", "batch", "waiting"), [(1000, 48, 0), (5, 48, 0), (1, 1, 0), (50, 7, 14), (5, 9, 3), (6, 9, 20)]
)
def test_the_queue_holds_what_a_deque_holds(size, batch, waiting):
    queue, model, random = Queue(size, 2, waiting=waiting), deque(maxlen=size + waiting), np.random.default_rng(size)
    serial = 0
    for step in range(40):
        ids = np.arange(serial, serial := serial + (batch if step % 5 else random.integers(0, batch + 1)))
        queue.add(keys_for(ids), ids)
        model.extend(ids.tolist())
        assert sorted(queue.ids.tolist()) == list(model)[: max(0, len(model) - waiting)]
        assert torch.equal(queue.negatives, keys_for(queue.ids))


def test_random_starting_vectors_are_negatives_but_have_no_age():
    bucket = FeatureBucket(10, 2, init="random")
    assert torch.allclose(bucket.negatives.norm(dim=1), torch.ones(10)) and measure_age(bucket, 0) == {}
    bucket.add(keys_for([1, 2]), [1, 2], step=0)
    assert len(bucket) == 10 and len(bucket.entries) == 2 and measure_age(bucket, 3)["age"] == 3


def test_ages_and_their_histogram():
    bucket = FeatureBucket(8, 2)
    for step in range(5):
        bucket.add(keys_for([step, step]), [step, step], step)
    shares = {"age_share/1": 0.25, "age_share/2": 0.25, "age_share/4": 0.5}
    assert measure_age(bucket, 5) == {"age": 2.5, "age_max": 4, "residence": 2.5, **shares}


def test_a_bucket_by_id_keeps_the_newest_feature_of_each_sample():
    bucket = FeatureBucket(3, 2, address="id")
    bucket.add(keys_for([1, 2, 3]), [70, 5, 70], 0, labels=[7, 0, 7])
    bucket.add(keys_for([4, 5]), [9, 5], 1)
    restored = FeatureBucket(3, 2, address="id")
    restored.load_state_dict(bucket.state_dict())
    assert restored.lookup(np.array([5, 9, 70]))[:, 0].tolist() == [5, 4, 3]
    assert restored.ages(2).tolist() == [2, 1, 1] and restored.labels.tolist() == [7, -1, -1]
    with pytest.raises(ValueError, match="room for 3"):
        restored.add(keys_for([6]), [11], 2)


def test_stored_keys_carry_no_gradient_and_bad_shapes_are_refused():
    queue = Queue(4, 2)
    queue.add(torch.ones(2, 2, requires_grad=True))
    assert not queue.negatives.requires_grad
    with pytest.raises(ValueError, match="shape"):
        queue.add(torch.ones(2, 3))
    with pytest.raises(ValueError, match="same length"):
        queue.add(torch.ones(2, 2), [1])


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.queue, self.bucket = Queue(200, 2), FeatureBucket(200, 2, address="id")


def test_a_store_moves_and_is_saved_with_its_owner_but_is_no_buffer(tmp_path):
    owner, restored, ids = Owner(), Owner(), np.arange(100, 0, -1)
    owner.queue.add(keys_for(ids), ids)
    owner.bucket.add(keys_for(ids), ids, 3, labels=ids % 2)
    safetensors.torch.save_model(owner, tmp_path / "owner")
    safetensors.torch.load_model(restored, tmp_path / "owner")
    assert len(restored.queue) == 100 and restored.queue.ids.tolist() == ids.tolist()
    assert restored.bucket.lookup(np.array([7]))[0, 0] == 7 and restored.bucket.ages(5).tolist() == [2] * 100
    assert not list(owner.buffers())  # which DistributedDataParallel would broadcast
    assert owner.double().bucket.negatives.dtype == torch.float64 and owner.bucket.ids.dtype == torch.int64
    assert owner.to("meta").queue.negatives.is_meta and owner.bucket.labels.is_meta and owner.bucket.ages(5).is_cpu
    with pytest.raises(RuntimeError, match=r"queue\.features"):
        restored.load_state_dict({})
