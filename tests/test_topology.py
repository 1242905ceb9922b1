"""Places and replicas, from groups that are written out by hand."""

from harness.topology import Groups, Place, Topology, replicas


def test_ranks_without_groups_are_all_data_parallel():
    topology = Topology(dict.fromkeys(range(3), Groups()))
    assert [topology.place(rank) for rank in range(3)] == [Place(data=rank) for rank in range(3)]
    assert topology.data_ranks == [0, 1, 2]
    assert topology.tensor_group(2) == (2,)


def test_tensor_and_pipeline_groups_join_into_one_data_index():
    # As in Megatron, the tensor index changes fastest, then the data index, then the stage.
    topology = Topology(
        {
            rank: Groups(
                tensor=(rank // 2 * 2, rank // 2 * 2 + 1), pipeline=(rank % 4, rank % 4 + 4)
            )
            for rank in range(8)
        }
    )
    assert topology.data_ranks == [0, 2]
    assert topology.place(5) == Place(data=0, tensor=1, pipeline=1)
    assert topology.place(6) == Place(data=1, tensor=0, pipeline=1)
    assert topology.tensor_group(6) == (6, 7)


def test_context_ranks_share_their_samples_and_expert_ranks_do_not():
    context = Topology(dict.fromkeys(range(2), Groups(context=(0, 1))))
    experts = Topology(dict.fromkeys(range(2), Groups(expert=(0, 1))))
    assert context.place(1) == Place(data=0, context=1)
    assert experts.place(1) == Place(data=1, expert=1)


def test_a_pipeline_keeps_the_order_of_its_stages():
    topology = Topology(dict.fromkeys(range(2), Groups(pipeline=(1, 0))))
    assert [topology.place(rank).pipeline for rank in range(2)] == [1, 0]


def test_a_rank_that_has_not_reported_is_left_out():
    topology = Topology({3: Groups(tensor=(2, 3)), 0: Groups(tensor=(0, 1))})
    assert topology.data_ranks == [0, 3]
    assert topology.place(3) == Place(data=1, tensor=1)


def test_groups_name_the_axes_in_use():
    assert Groups().axes == []
    assert Groups(pipeline=(0, 2), tensor=(0, 1)).axes == ["tensor", "pipeline"]


def test_ranks_with_the_same_slice_are_replicas():
    slices = [
        (0, {"weight": "top", "bias": "whole"}),
        (1, {"weight": "bottom", "bias": "whole"}),
        (2, {"weight": "top"}),
    ]
    assert replicas(slices) == {"weight": {"top": [0, 2], "bottom": [1]}, "bias": {"whole": [0, 1]}}
