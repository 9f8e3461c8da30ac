# Owner(s): ["oncall: distributed"]

import pickle

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


def make_spec():
    root = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "tp"))
    return DTensor.from_local(torch.ones(2), root["tp"], [Shard(0)])._spec


class TestMeshPickledHash(TestCase):
    def test_hashes_cached_by_another_process_are_dropped(self):
        with fake_world(4):
            local, saved = make_spec(), make_spec()
            for value in (saved, saved.mesh, saved.mesh._root_mesh):
                value._hash = 12345
            loaded = pickle.loads(pickle.dumps(saved))
            self.assertIn(loaded.mesh, {local.mesh})
            self.assertIn(loaded.mesh._root_mesh, {local.mesh._root_mesh})
            self.assertIn(loaded, {local})

    def test_hashing_a_mesh_does_not_change_its_pickle(self):
        # Inductor's cache keys are pickles.
        with fake_world(4):
            mesh = init_device_mesh("cpu", (4,))
            before = pickle.dumps(mesh)
            hash(mesh)
            self.assertEqual(pickle.dumps(mesh), before)


if __name__ == "__main__":
    run_tests()
