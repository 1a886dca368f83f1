"""A stand-in for Dask-CUDA's cluster, with its rule: one worker for each visible GPU, named after it."""

import copy
import os

from distributed import LocalCluster


class LocalCUDACluster(LocalCluster):
    def __init__(self, n_workers, **options):
        super().__init__(n_workers=0, processes=True, **options)
        self.cuda_visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        self.scale(n_workers)
        self.sync(self._correct_state)

    def new_worker_spec(self):
        name, spec = min(set(self.cuda_visible_devices) - set(self.worker_spec)), copy.deepcopy(self.new_spec)
        first = self.cuda_visible_devices.index(name)
        order = self.cuda_visible_devices[first:] + self.cuda_visible_devices[:first]
        spec["options"] |= {"env": {"CUDA_VISIBLE_DEVICES": ",".join(order)}, "plugins": set()}
        return {name: spec}
