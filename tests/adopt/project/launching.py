"""Classes with the interface of DeepSpeed's, whose own are not installed with it."""

import inspect
import os

import pytest
import torch
import torch.distributed as dist


def set_accelerator_visible():
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,2,3,4,5,6,7,0"


class Launcher:
    world_size = 2
    set_dist_env = True
    exec_timeout = 100

    def launch(self, request, method, world_size):
        self.method = method
        names = inspect.signature(method).parameters
        self.values = {name: request.getfixturevalue(name) for name in names}
        self._launch_with_file_store(request, world_size)

    def _launch_with_file_store(self, request, world_size):
        self._launch_procs(world_size, "")

    def _launch_procs(self, num_procs, init_method):
        pytest.fail("the project's own launcher was called")

    def _dist_run(self, local_rank, num_procs, master_port, init_method, skip_msg=""):
        if self.set_dist_env:
            os.environ["WORLD_SIZE"] = str(num_procs)
        set_accelerator_visible()
        torch.cuda.set_device(local_rank)
        if not dist.is_initialized():
            dist.init_process_group("nccl", init_method, rank=local_rank, world_size=num_procs)
        try:
            self.method(**self.values)
        except pytest.skip.Exception as skip:
            return skip.msg
        return skip_msg

    def _dist_destroy(self):
        dist.destroy_process_group()


class DistributedTest(Launcher):
    is_dist_test = True

    def __call__(self, request):
        mark = request.node.get_closest_marker("world_size")
        method = getattr(self, request.function.__name__)
        self.launch(request, method, mark.args[0] if mark else self.world_size)


class DistributedFixture(Launcher):
    is_dist_fixture = True

    def __call__(self, request):
        self.launch(request, self.run, self.world_size)
