import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypool import Config, ConfigError
from raypool.errors import ShortfallError
from raypool.supervisor.policy.placement import (
    Node,
    Placement,
    demand,
    demand_for_one,
    place,
    place_one,
    with_listeners,
)

LAPTOP = Node("laptop", "laptop", cpus=2)
HEAD = Node("head", "head", cpus=0, is_head=True)


def box(name, gpus, free=None):
    return Node(name, name, cpus=32, gpus=gpus, free_gpus=gpus if free is None else free)


def plan(nodes, span=1, engines=None, **encoder):
    engine = {"replicas": engines, "args": {"tensor_parallel_size": span}}
    return place(Config(model="m", engine=engine, encoder=encoder), nodes)


def test_two_cores_get_one_of_each():
    assert str(plan([LAPTOP])).splitlines() == [
        "  engine 0         laptop, CPU, 2 threads",
        "  encoder 0        laptop, CPU, 2 threads",
        "  preprocessor 0   laptop, CPU, 1 thread",
        "  router 0         laptop, CPU, 1 thread",
    ]


def test_replicas_divide_the_cores_unless_told_otherwise():
    whole = plan([LAPTOP], engines=3, replicas=2, threads=5)
    assert [placement.threads for placement in whole.engines + whole.encoders] == [1, 1, 1, 5, 5]


def test_one_gpu_is_shared_and_the_head_holds_only_the_router():
    whole = plan([HEAD, box("a", 1)])
    assert [(placement.gpus, placement.beside) for placement in whole.engines] == [(1, None)]
    assert [(placement.gpus, placement.beside) for placement in whole.encoders] == [(0, (0, 0))]
    assert {placement.node.id for placement in whole.preprocessors} == {"a"}
    assert whole.router.node == HEAD


def test_an_engine_with_a_sharded_tower_of_its_own_gets_one_encoder():
    whole = plan([box("a", 4)], span=2)
    assert [each.beside for each in whole.encoders] == [(0, 0), (1, 0)]
    assert len(whole.preprocessors) == 8


@pytest.mark.parametrize(("gpus", "span", "encoders"), [(3, 2, 1), (7, 4, 1), (8, 3, 2)])
def test_gpus_that_are_too_few_for_an_engine_go_to_encoders(gpus, span, encoders):
    whole = plan([box("a", gpus)], span)
    assert len(whole.engines) == gpus // span
    assert [(each.gpus, each.beside) for each in whole.encoders] == [(1, None)] * encoders


@pytest.mark.parametrize("other", [box("b", 8, free=7), box("small", 1)])
def test_a_spare_gpu_does_not_draw_all_the_encoding_to_its_node(other):
    whole = plan([box("a", 8), other], span=2)
    assert [each.node for each in whole.encoders] == [each.node for each in whole.engines]


@pytest.mark.parametrize("given", [{"engines": 1}, {"replicas": 1}, {"backend": "transformers"}])
def test_they_stay_free_if_actors_are_counted_or_only_encoders_encode(given):
    assert not any(each.gpus for each in plan([box("a", 3)], 2, **given).encoders)


def test_otherwise_encoders_and_preprocessors_grow_with_an_engines_gpus():
    whole = plan([box("a", 4)], span=2, backend="transformers")
    assert sorted(each.beside for each in whole.encoders) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len(whole.preprocessors) == 8
    assert [each.beside for each in plan([box("a", 4)], 2, replicas=2).encoders] == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("cpus", "gpus", "given", "count"),
    [(2, 0, None, 1), (64, 1, None, 2), (16, 8, None, 4), (2, 0, 3, 3)],
)
def test_listeners_grow_with_the_cores_and_the_engines(cpus, gpus, given, count):
    config = Config(model="m", server={"replicas": given})
    whole = place(config, [Node("head", "head", cpus, gpus, gpus, is_head=True)])
    assert len(with_listeners(config, whole).listeners) == count


def test_dedicated_encoders_take_the_gpus_that_engines_cannot_use():
    whole = plan([box("a", 4), box("b", 1)], span=4, replicas=2, gpus=0.5)
    assert [placement.node.id for placement in whole.engines + whole.encoders] == ["a", "b", "b"]


@pytest.mark.parametrize(
    ("nodes", "request_", "message"),
    [
        ([LAPTOP], {"span": 2}, "2 GPUs per engine, but the cluster has none"),
        ([LAPTOP], {"gpus": 1}, "encoder.gpus is 1, but the cluster has no GPU"),
        ([HEAD], {}, "no node of the cluster offers a CPU or a GPU"),
        ([box("a", 1)], {"gpus": 1}, "needs 2 GPU.* 1 missing"),
        ([box("a", 8, free=0)], {}, "1 missing. Free now: 0 of 8 on a"),
        ([box("a", 2), box("b", 2)], {"span": 4}, "an engine needs its 4 on one node"),
    ],
)
def test_a_misfit_says_what_is_missing(nodes, request_, message):
    with pytest.raises(ConfigError, match=message):
        plan(nodes, **request_)


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=4),
    st.integers(1, 4),
    st.none() | st.integers(1, 4),
    st.sampled_from([None, 0.3, 0.5, 1]),
)
def test_no_node_is_overbooked(sizes, span, encoders, gpus):
    nodes = [box(str(index), size) for index, size in enumerate(sizes)]
    try:
        whole = plan(nodes, span, replicas=encoders, gpus=gpus)
    except ConfigError:
        assert max(sizes) < span or sum(sizes) < span + (encoders or 1)
        return
    placements = whole.engines + whole.encoders
    assert all(sum(s.gpus for s in placements if s.node == node) <= node.gpus for node in nodes)
    for placement in whole.encoders:
        assert placement.gpus or placement.node == whole.engines[placement.beside[0]].node


def test_pools_without_engines():
    def placements(**sections):
        nodes = [Node("head", "head", 8, is_head=True), Node("gpu", "gpu", 4, 2, 2)]
        return place(Config(model="m", engine={"replicas": 0}, **sections), nodes)

    encoding, rendering = placements(), placements(encoder={"replicas": 0})
    assert (encoding.engines, [placement.gpus for placement in encoding.encoders]) == ((), [1])
    assert rendering.engines == rendering.encoders == () and len(rendering.preprocessors) == 3
    with pytest.raises(ConfigError, match=r"encoder\.replicas is 0, so engine\.replicas must"):
        Config(model="m", encoder={"replicas": 0})


def test_roles_select_nodes_by_label_or_resource():
    nodes = [
        Node("a", "a", 8, 2, 2, labels={"role": "small"}),
        Node("b", "b", 8, 2, 2, resources={"large": 1}),
        Node("c", "c", 8, labels={"role": "cpu"}),
    ]
    sections = {
        "encoder": {"labels": {"role": "small"}},
        "engine": {"resources": {"large": 1}},
        "preprocessor": {"labels": {"role": "cpu"}},
    }
    whole = place(config := Config(model="m", **sections), nodes)
    placements = (whole.encoders, whole.engines, whole.preprocessors)
    assert ["".join(placement.node.id for placement in role) for role in placements] == [
        "a",
        "bb",
        "cc",
    ]
    assert demand(config) == [({"GPU": 1, "large": 1}, {}), ({"GPU": 1}, {"role": "small"})]
    with pytest.raises(ConfigError, match=r"no node of the cluster has encoder\.labels"):
        place(config, nodes[1:])
    with pytest.raises(ConfigError, match="the nodes that `encoder` selects have too few"):
        place(Config(model="m", encoder={"labels": {"role": "cpu"}}, engine={"replicas": 1}), nodes)


def test_one_more_actor_goes_where_there_is_room_or_waits():
    busy, free = (Node(n, n, 4, 1, resources_free={"GPU": g}) for n, g in (("a", 0.25), ("b", 1)))
    config, half = Config(model="m", encoder={"threads": 4}), Placement(busy, gpus=0.5)
    assert place_one("encoder", config.encoder, [busy, free], half, [half]).node == free
    on_cpu = Placement(busy, threads=4)
    assert place_one("encoder", config.encoder, [busy, free], on_cpu, [on_cpu]).node == free
    for placement in (half, on_cpu):
        with pytest.raises(ShortfallError, match="no node has room for another encoder"):
            place_one("encoder", config.encoder, [busy], placement, [placement])
    assert [demand_for_one(config.encoder, each, [busy, free]) for each in (half, on_cpu)] == [
        ({"GPU": 0.5}, {}),
        ({"CPU": 4}, {"ray.io/node-id": "!in(a,b)"}),
    ]
    with pytest.raises(ConfigError, match=r"max_replicas needs encoder\.gpus"):
        place(Config(model="m", encoder={"max_replicas": 2}), [free])
