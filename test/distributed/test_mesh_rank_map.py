# Owner(s): ["oncall: distributed"]

import copy
import io
import itertools
import math
import pickle
import random
import tracemalloc
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


def random_ranks(rng):
    """A range, a strided view of one, or a shuffle, with up to four dimensions."""
    shape = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rng.randint(1, 4))]
    ranks = torch.arange(math.prod(shape)).view(shape)
    kind = rng.choice(["range", "view", "view", "shuffle"])
    if kind == "view":
        ranks = ranks * rng.randint(1, 2) + rng.randint(0, 3)
        dims = rng.sample(range(len(shape)), len(shape))
        view = ranks.flip(dims[: rng.randint(0, 2)]).permute(dims)
        return view.clone(memory_format=torch.contiguous_format)
    if kind == "shuffle":
        shuffled = rng.sample(range(ranks.numel() + 2), ranks.numel())
        return torch.tensor(shuffled).view(shape)
    return ranks


def select(ranks, dims, rank):
    """The slice of ``ranks`` along ``dims`` that holds ``rank``."""
    (coordinate,) = (ranks == rank).nonzero().tolist()
    return ranks[
        tuple(slice(None) if d in dims else c for d, c in enumerate(coordinate))
    ]


def state_of_earlier_releases(mesh):
    ranks = tuple(mesh._flatten_rank_map)
    keys = ["_device_type", "_layout", "_mesh_dim_names", "_root_mesh", "_thread_id"]
    keys += ["_flatten_mapping", "_dim_group_names", "_rank", "_coordinate_on_dim"]
    state = {key: getattr(mesh, key) for key in keys}
    state.update(_rank_map=torch.tensor(ranks).int(), _flatten_rank_map=ranks)
    return {**state, "_hash": 12345, "_preserve_rank_order": False}


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class TestMeshRankMap(TestCase):
    def test_mesh_aliases_no_tensor(self):
        with fake_world(4):
            for ranks in ([0, 1, 2, 3], [0, 1, 3]):
                tensor = torch.tensor(ranks, dtype=torch.int)
                mesh = DeviceMesh("cpu", tensor)
                for alias in (tensor, mesh.mesh, mesh._rank_map):
                    alias.zero_()
                    self.assertEqual(mesh.mesh.tolist(), ranks)

    def check_mesh(self, mesh, expected):
        self.assertEqual(mesh.mesh.tolist(), expected.tolist())
        self.assertEqual(mesh.mesh.dtype, torch.int)
        rank = dist.get_rank()
        self.assertEqual(expected[mesh.get_coordinate()].item(), rank)
        for dim, group in enumerate(mesh.get_all_groups()):
            self.assertCountEqual(
                dist.get_process_group_ranks(group),
                select(expected, [dim], rank).tolist(),
            )
        for twin in (copy.deepcopy(mesh), pickle.loads(pickle.dumps(mesh))):
            self.assertTrue(twin == mesh and hash(twin) == hash(mesh))

    def derive_meshes(self, rng, ranks):
        """Yields random meshes of one root, each with its ranks by tensor indexing."""
        rank, names = dist.get_rank(), tuple("abcd"[: ranks.ndim])
        root = DeviceMesh("cpu", ranks, mesh_dim_names=names)
        yield root, ranks

        dims = sorted(rng.sample(range(ranks.ndim), rng.randint(1, ranks.ndim)))
        sliced = root[tuple(names[d] for d in dims)]
        sliced_ranks = select(ranks, dims, rank)
        yield sliced, sliced_ranks

        flat = sliced._flatten("flat")
        yield flat, sliced_ranks.flatten()

        order = rng.sample(range(len(dims)), len(dims))
        joined = DeviceMesh._concatenate([root[names[dims[i]]] for i in order])
        yield joined, sliced_ranks.permute(order)
        yield joined._flatten("joined"), sliced_ranks.permute(order).flatten()

        cut = rng.randint(0, len(dims))
        sizes = (math.prod(sliced.shape[:cut]), math.prod(sliced.shape[cut:]))
        yield flat._unflatten(0, sizes, ("x", "y")), sliced_ranks.reshape(sizes)

        dim = rng.randrange(ranks.ndim)
        size = ranks.size(dim)
        outer = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        split = root._unflatten(dim, (outer, size // outer), ("u", "v"))
        split_ranks = ranks.unflatten(dim, (outer, -1))
        yield split, split_ranks
        yield split["u"], select(split_ranks, [dim], rank)

    def test_random_meshes_agree_with_tensor_indexing(self):
        for seed in range(120):
            rng = random.Random(seed)
            ranks = random_ranks(rng)
            rank = rng.choice(ranks.flatten().tolist())
            with self.subTest(seed=seed), fake_world(ranks.max().item() + 1, rank):
                meshes = list(self.derive_meshes(random.Random(seed), ranks))
                twins = self.derive_meshes(random.Random(seed), ranks.clone())
                for (mesh, expected), (twin, _) in zip(meshes, twins):
                    self.check_mesh(mesh, expected)
                    self.assertTrue(twin == mesh and hash(twin) == hash(mesh))
                    self.assertIs(
                        mesh._flatten_rank_map, meshes[0][0]._flatten_rank_map
                    )

    def test_rank_map_acts_as_a_tuple(self):
        from torch.distributed._rank_map import _RankMap

        rng = random.Random(0)
        tuples = [tuple(random_ranks(rng).flatten().tolist()) for _ in range(60)]
        tuples += [(), *itertools.permutations(range(4)), (0, 2, 4, 3, 5, 7)]
        maps = [_RankMap.of(ranks) for ranks in tuples]
        for ranks, rank_map in zip(tuples, maps):
            self.assertTrue(ranks == rank_map and hash(ranks) == hash(rank_map))
            self.assertTrue(rank_map[::-2] == ranks[::-2])
            self.assertTrue(
                all(rank_map[i] == ranks[i] for i in range(-len(ranks), len(ranks)))
            )
            self.assertRaises(IndexError, lambda m=rank_map: m[len(m)])
            self.assertTrue(rank_map.to_tensor().tolist() == list(rank_map))
            for rank in range(-1, max(ranks, default=0) + 3):
                position = ranks.index(rank) if rank in ranks else None
                self.assertTrue(rank_map.position_of(rank) == position)
            for other, other_map in zip(tuples, maps):
                self.assertTrue((rank_map == other_map) == (ranks == other))
                self.assertTrue((rank_map <= other) == (ranks <= other))

    def test_meshes_compare_by_flattened_ranks_and_layout(self):
        def inner(ranks):
            return DeviceMesh("cpu", ranks, mesh_dim_names=("a", "b"))["b"]

        with fake_world(4):
            cube = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("x", "y", "b"))
            self.assertTrue(cube["b"] == inner([[0, 1], [2, 3]]))
            self.assertTrue(cube["b"] != inner([[0, 1], [3, 2]]))

    def test_rank_outside_the_mesh(self):
        with fake_world(8, rank=5):
            mesh = DeviceMesh("cpu", [[0, 2], [4, 6]], mesh_dim_names=("a", "b"))
            self.assertIsNone(mesh.get_coordinate())
            self.assertEqual(mesh.mesh.tolist(), [[0, 2], [4, 6]])
            with self.assertRaisesRegex(RuntimeError, "contain the local rank"):
                mesh["a"]
            with self.assertRaisesRegex(AssertionError, "rank 5 appears 2 times"):
                DeviceMesh("cpu", [5, 5], _init_backend=False)

    def test_memory_is_independent_of_the_number_of_ranks(self):
        with fake_world(1, rank=0):
            ranks = torch.arange(2**16).view(8, -1).T
            root = DeviceMesh(
                "cpu", ranks, mesh_dim_names=("dp", "tp"), _init_backend=False
            )
            root._dim_group_names = []
            root["tp"]
            tracemalloc.start()
            self.addCleanup(tracemalloc.stop)
            self.assertEqual(hash(root["dp"]), hash(copy.deepcopy(root["dp"])))
            self.assertLess(tracemalloc.get_traced_memory()[1], 2**16)
            self.assertLess(len(pickle.dumps(root["dp"])), 2000)

    def test_dtensor_loads_with_weights_only(self):
        with fake_world(6, rank=3):
            ranks = [[0, 1], [2, 3], [4, 5]]
            root = DeviceMesh("cpu", ranks, mesh_dim_names=("a", "b"))
            root._flatten()
            x = DTensor.from_local(torch.ones(2), root["b"], [Shard(0)])
            loaded = [save_and_load(x)]
            with mock.patch.object(
                DeviceMesh, "__getstate__", state_of_earlier_releases
            ):
                loaded.append(save_and_load(x))
            for y in loaded:
                self.check_mesh(y.device_mesh, torch.tensor([2, 3]))
                self.assertEqual(hash(y.device_mesh), hash(root["b"]))
                self.assertEqual((x + y).to_local(), torch.full((2,), 2.0))

    def test_compiled_code_reads_the_ranks(self):
        def read(x, mesh):
            ranks = mesh._flatten_rank_map
            return x + mesh.mesh.shape[0] + len(ranks) * ranks[1]

        compiled = torch.compile(read, backend="eager", fullgraph=True)
        with fake_world(4):
            for ranks in ([0, 1, 2, 3], [0, 2, 3]):
                mesh = DeviceMesh("cpu", ranks)
                x = torch.zeros(1)
                self.assertEqual(compiled(x, mesh), read(x, mesh))


if __name__ == "__main__":
    run_tests()
