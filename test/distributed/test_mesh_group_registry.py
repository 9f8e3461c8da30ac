# Owner(s): ["oncall: distributed"]

import copy
import pickle
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


def make_root():
    return init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))


class TestMeshGroupRegistry(TestCase):
    def assert_groups_found_while_compiling(self, mesh):
        expected = mesh.get_all_groups()
        with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
            self.assertTrue(mesh.get_all_groups() == expected)

    def test_copies_of_flattened_and_unflattened_meshes(self):
        with fake_world(8):
            flat = make_root()["a", "b"]._flatten()
            for mesh in (flat, flat._unflatten(0, (2, 2), ("x", "y"))):
                for twin in (copy.deepcopy(mesh), pickle.loads(pickle.dumps(mesh))):
                    self.assert_groups_found_while_compiling(twin)

    def test_concatenation_of_slices_of_two_roots(self):
        with fake_world(8):
            mesh = DeviceMesh._concatenate([make_root()["a"], make_root()["c"]])
            self.assert_groups_found_while_compiling(mesh)


if __name__ == "__main__":
    run_tests()
